#include "compression/quantize/survey.h"

#include <algorithm>

#include "quant/transform/channel_paths.h"

namespace wring {

bool may_become_dynamic(const LayerSettings& settings, const LadderRules& rules) {
  return settings.type == NumberType::kInt8 && settings.activation_bits == 8 &&
         (rules.overrules_keys || !settings.given.activations);
}

Diagnosed survey(const QuantizedModel& quantized, const QuantizeOptions& options,
                 const Calibration& calibration) {
  Diagnosed found{.sites = find_rounding_sites(quantized), .work = calibration.samples().work()};
  const Selection<LayerSettings> selection = calibration.selection(options);
  const GraphIndex index(quantized.float_model.graph);
  std::map<std::string, const Node*> nodes;
  for_each_node(quantized.float_model.graph, [&](const Node& node) {
    nodes[node.name] = &node;
    found.layers[node.name] = selection.settings(node);
    const bool is_asked_for = options.full || std::ranges::count(options.ops, node.op) > 0 ||
                              calibration.context().target.always_integer_ops.contains(node.op);
    if (is_product(node) ? !find_layer(node, index) : is_asked_for) found.pinned.insert(node.name);
  });
  const std::set<std::string> named = pinned_tensors(options);
  double total = 0;
  for (const RoundingSite& site : found.sites) {
    // The step's keys are for integer layers, and say nothing of weights that are only stored.
    if (site.is_weight() && site.quantizer().is_weight_only) {
      const Node& node = *nodes.at(*site.readers.begin());
      LayerSettings& settings = found.layers.at(node.name);
      if (!selection.is_overridden(node))
        settings = {.symmetric = settings.symmetric, .ranges = settings.ranges};
    }
    bool is_named = named.contains(site.tensor);
    for (const auto& [input, quantizer] : site.quantizers) {
      if (!site.is_weight()) continue;
      const Node& node = *nodes.at(*site.readers.begin());
      is_named = is_named || named.contains(node.inputs[input]);
      const auto size = static_cast<double>(index.constant(node.inputs[input])->size());
      found.weights[node.name] += size;
      total += size;
    }
    if (!is_named) continue;
    found.pinned.insert(site.readers.begin(), site.readers.end());
    found.pinned.insert(site.maker);
  }
  for (auto& [node, share] : found.weights) share /= total;
  return found;
}

}  // namespace wring
