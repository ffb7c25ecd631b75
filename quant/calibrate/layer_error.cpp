#include "quant/calibrate/layer_error.h"

#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/quantizer.h"
#include "quant/calibrate/distribution.h"

namespace wring {
namespace {

double mean_square(const Histogram& histogram) {
  double total = 0;
  const Distribution distribution(histogram);
  for (const auto& [values, share] : distribution.bins()) {
    const double middle = (values.low + values.high) / 2;
    total += share * middle * middle;
  }
  return total;
}

}  // namespace

LayerErrorProbe::LayerErrorProbe(Model quantized, const std::set<std::string>& layers)
    : model_(std::move(quantized)) {
  std::unordered_map<std::string, std::string> unrounded;
  for_each_node(model_.graph, [&](const Node& node) {
    if (is_quantizer(node)) unrounded[node.outputs[0]] = node.inputs[0];
  });

  // Each layer gets a twin that goes on reading the quantizers, which all else now bypasses.
  NameMaker names(model_.graph);
  std::vector<Node> added;
  for (const Node& node : model_.graph.nodes) {
    if (!layers.contains(node.name)) continue;
    Node twin = node;
    twin.name = names.make(node.name + "/twin");
    twin.outputs = {names.make(node.outputs[0] + "/twin")};
    const Probe& probe =
        probes_.emplace_back(node.name, node.outputs[0], names.make(node.outputs[0] + "/error"));
    added.push_back(twin);
    added.push_back(
        {names.make(node.name + "/error"), "Sub", {twin.outputs[0], probe.output}, {probe.error}});
    if (model_.types.contains(probe.output)) model_.types[probe.error] = model_.types[probe.output];
  }
  redirect_inputs(model_.graph, unrounded);
  model_.graph.nodes.insert(model_.graph.nodes.end(), added.begin(), added.end());
  sort_nodes(model_.graph);
}

std::vector<StatsRequest> LayerErrorProbe::requests() const {
  std::vector<StatsRequest> requests;
  for (const Probe& probe : probes_) {
    requests.push_back({.tensor = probe.output});
    requests.push_back({.tensor = probe.error});
  }
  return requests;
}

std::map<std::string, double> LayerErrorProbe::noise(
    const std::map<std::string, TensorStats>& stats) const {
  std::map<std::string, double> by_layer;
  for (const Probe& probe : probes_) {
    const Histogram& output = stats.at(probe.output).histogram;
    const Histogram& error = stats.at(probe.error).histogram;
    if (finite_count(output) == 0 || finite_count(error) == 0) continue;
    by_layer[probe.layer] = mean_square(error) / mean_square(output);
  }
  return by_layer;
}

}  // namespace wring
