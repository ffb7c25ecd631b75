#include "compression/quantize/layer_effects.h"

#include "compression/scoring.h"

namespace wring {
namespace {

OutcomeTable table_of_effects(const std::vector<RoundingSite>& sites,
                              const std::vector<SiteEffect>& effects) {
  std::multimap<double, const RoundingSite*, std::greater<>> by_noise;
  for (size_t at = 0; at < sites.size(); ++at) {
    if (!sites[at].is_copy) by_noise.emplace(effects[at].noise, &sites[at]);
  }
  OutcomeTable table{"effects", {"rounding", "of", "output_sqnr_db"}};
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
                    const std::set<std::string>& raised, StepOutcome& outcome) {
  outcome.tables.push_back(table_of_effects(sites, effects));
  for (size_t at = 0; at < sites.size(); ++at) {
    std::set<std::string> nodes = sites[at].readers;
    if (!sites[at].maker.empty()) nodes.insert(sites[at].maker);
    for (const std::string& node : nodes) {
      if (!raised.contains(node)) outcome.output_noise[node] += effects[at].noise;
    }
  }
}

}  // namespace wring
