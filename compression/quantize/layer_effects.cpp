#include "compression/quantize/layer_effects.h"

#include <algorithm>
#include <cmath>

#include "compression/scoring.h"
#include "quant/target.h"

namespace wring {
namespace {

constexpr const char* kEffectsTable = "effects";
constexpr const char* kFullRangeTable = "full_weight_range";

OutcomeTable table_of_effects(const std::vector<RoundingSite>& sites,
                              const std::vector<SiteEffect>& effects) {
  std::multimap<double, const RoundingSite*, std::greater<>> by_noise;
  for (size_t at = 0; at < sites.size(); ++at) {
    if (!sites[at].is_copy) by_noise.emplace(effects[at].noise, &sites[at]);
  }
  OutcomeTable table{kEffectsTable, {"rounding", "of", "output_sqnr_db"}};
  for (const auto& [noise, site] : by_noise) {
    table.rows.push_back({std::string(site->is_weight() ? "weights" : "activation"),
                          site->is_weight() ? *site->readers.begin() : site->tensor,
                          decibels(noise)});
  }
  return table;
}

}  // namespace

std::vector<double> equal_importance(const Departure& departure) {
  std::vector<double> importance;
  importance.reserve(departure.energies.size());
  for (const double energy : departure.energies) importance.push_back(energy > 0 ? 1 / energy : 0);
  return importance;
}

void record_effects(const std::vector<RoundingSite>& sites, const std::vector<SiteEffect>& effects,
                    const std::set<std::string>& raised, const Target& target,
                    StepOutcome& outcome) {
  outcome.tables.push_back(table_of_effects(sites, effects));
  double total = 0;
  double of_halved_weights = 0;
  for (size_t at = 0; at < sites.size(); ++at) {
    const RoundingSite& site = sites[at];
    std::set<std::string> nodes = site.readers;
    if (!site.maker.empty()) nodes.insert(site.maker);
    std::erase_if(nodes, [&](const std::string& node) { return raised.contains(node); });
    for (const std::string& node : nodes) outcome.output_noise[node] += effects[at].noise;
    if (nodes.empty()) continue;
    total += effects[at].noise;
    if (site.is_weight() && site.quantizer().codes.highest == target.weight_limit) {
      of_halved_weights += effects[at].noise;
    }
  }
  if (target.with_vnni.empty() || of_halved_weights <= 0) return;
  const double step = static_cast<double>(target.weight_limit) /
                      static_cast<double>(find_target(target.with_vnni).weight_limit);
  const double gain = std::abs(decibels(1 - (1 - step * step) * of_halved_weights / total));
  outcome.tables.push_back({kFullRangeTable, {"gain_db"}, {{gain}}});
}

std::optional<double> gain_from_full_weight_range(const StepOutcome& outcome) {
  const auto table = std::ranges::find(outcome.tables, kFullRangeTable, &OutcomeTable::name);
  if (table != outcome.tables.end()) return std::get<double>(table->rows.front().front());
  const bool is_measured =
      std::ranges::count(outcome.tables, kEffectsTable, &OutcomeTable::name) > 0;
  return is_measured ? std::optional(0.0) : std::nullopt;
}

}  // namespace wring
