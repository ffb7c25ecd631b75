#include "coordinator/verdict/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "compression/scoring.h"
#include "core/graph/index.h"
#include "quant/target.h"

namespace wring {
namespace {

constexpr size_t kWorstLayersNamed = 5;

// By the noise that a layer adds to the outputs. Where that is not known, by the share of its
// operands that was lost, whether to rounding or to removal.
using Harms = std::multimap<double, Diagnosis::Layer, std::greater<>>;

// Of each layer that reads floating weights directly.
std::map<std::string, int64_t> count_nonzero_weights(const Model& model) {
  const GraphIndex index(model.graph);
  std::map<std::string, int64_t> counts;
  for_each_node(model.graph, [&](const Node& node) {
    const Tensor* weight = index.constant(node.input(1));
    if (weight == nullptr || weight->rank() < 2 || !is_floating(weight->dtype())) return;
    counts[node.name] = weight->size() - std::ranges::count(weight->to_vector<float>(), 0.0F);
  });
  return counts;
}

void add_removals(const Model& original, const Model& written, Harms& harms) {
  const std::map<std::string, int64_t> before = count_nonzero_weights(original);
  for (const auto& [layer, count] : count_nonzero_weights(written)) {
    const auto whole = before.find(layer);
    if (whole == before.end() || count >= whole->second) continue;
    const double kept = static_cast<double>(count) / static_cast<double>(whole->second);
    harms.insert({1 - kept, {layer, fmt::format("keeps {:.0f}% of its weights", 100 * kept)}});
  }
}

std::string remedy_on_target(const std::string& kind, const Target& target) {
  if (kind != "quantize_weights" || !target.takes_packed_weights()) return remedy_for(kind);
  return "give it more `bits` or a larger `type`, for all layers or under `overrides` for the "
         "worst; leave `rounding` at its default; or calibrate on more text";
}

}  // namespace

Diagnosis diagnose(const std::vector<StepRecord>& steps, const Model& original,
                   const Model& written, const Target& target) {
  Diagnosis diagnosis;
  Harms harms;
  std::set<std::string> kinds;
  for (const StepRecord& step : steps) {
    if (kinds.insert(step.kind).second) {
      diagnosis.remedies.push_back(
          fmt::format("{}: {}", step.name, remedy_on_target(step.kind, target)));
    }
    for (const LayerOutcome& layer : step.outcome.layers) {
      const std::map<std::string, double>& effects = step.outcome.output_noise;
      double noise = effects.contains(layer.name) ? effects.at(layer.name) : 0;
      if (effects.empty()) noise = layer.input_noise.value_or(0) + layer.weight_noise.value_or(0);
      if (noise > 0) harms.insert({noise, {layer.name, fmt::format("{:.1f} dB", decibels(noise))}});
    }
  }
  add_removals(original, written, harms);
  for (const auto& [share, layer] : harms) {
    if (diagnosis.worst_layers.size() < kWorstLayersNamed) diagnosis.worst_layers.push_back(layer);
  }
  return diagnosis;
}

}  // namespace wring
