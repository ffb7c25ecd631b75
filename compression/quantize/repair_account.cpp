// What a repair says of its work, for the summary and the report.
#include <fmt/ranges.h>

#include "compression/quantize/layer_effects.h"
#include "compression/quantize/repair.h"
#include "core/base/text.h"

namespace wring {
namespace {

std::string name_some(const char* what, const std::vector<std::string>& layers) {
  return fmt::format("{} in {} ({})", what, count_of(std::ssize(layers), "layer"), join(layers, 3));
}

}  // namespace

std::string Repair::describe() const {
  const std::map<std::string, Fineness> raised = ladder_->precisions(chosen_.rungs);
  const auto layers_where = [&](const auto& is_chosen) {
    std::vector<std::string> layers;
    for (const RoundingSite& site : found_.sites) {
      if (!site.is_weight()) continue;
      const std::string& node = *site.readers.begin();
      if (is_chosen(node, raised.contains(node) ? raised.at(node) : Fineness::kAsGiven)) {
        layers.push_back(node);
      }
    }
    return layers;
  };
  std::vector<std::string> parts;
  const auto add = [&](const char* what, const std::vector<std::string>& layers) {
    if (!layers.empty()) parts.push_back(name_some(what, layers));
  };
  for (const auto& [what, level] :
       {std::pair("floats", Fineness::kFloat),
        {"float activations and 16-bit weights", Fineness::kWideWeights},
        {"float activations", Fineness::kFloatActivations},
        {"8 bits", Fineness::kEightBits}}) {
    add(what, layers_where([&](auto&, Fineness precision) { return precision == level; }));
  }
  add("dynamic ranges", layers_where([&](auto& node, Fineness precision) {
        return dynamic_.contains(node) && precision < Fineness::kFloatActivations;
      }));
  add("error feedback", layers_where([&](auto& node, Fineness precision) {
        return solved_.contains(node) && precision == Fineness::kAsGiven;
      }));
  return fmt::format("{}", fmt::join(parts, "; "));
}

void Repair::record(StepOutcome& outcome) const {
  const std::map<std::string, Fineness> raised = ladder_->precisions(chosen_.rungs);
  OutcomeTable table{"raised", {"layer", "to", "weight_bits", "multiply_add_share"}};
  for (LayerOutcome& layer : outcome.layers) {
    if (!raised.contains(layer.name)) continue;
    const Fineness precision = raised.at(layer.name);
    const bool is_float = precision == Fineness::kFloat;
    if (is_float) layer.detail = "spared, since any rounding here harms the outputs";
    const int bits = raised_to(precision, found_.layers.at(layer.name), rules_).weight_bits;
    table.rows.push_back({layer.name,
                          std::string(precision == Fineness::kEightBits ? "8 bits" : "float"),
                          int64_t{layer.compressed ? bits : 32},
                          found_.work.contains(layer.name) ? found_.work.at(layer.name) : 0.0});
  }
  outcome.tables.push_back(std::move(table));
  std::set<std::string> names;
  for (const auto& [name, precision] : raised) names.insert(name);
  record_effects(found_.sites, found_.effects, names, outcome);
}

}  // namespace wring
