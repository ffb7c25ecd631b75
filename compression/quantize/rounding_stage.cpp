#include "compression/quantize/rounding_stage.h"

#include <map>

#include "compression/quantize/weight_rounding.h"
#include "core/graph/edit.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

// The layers to solve, and beside each its quantizer's node.
struct Chosen {
  std::vector<LayerToRound> layers;
  std::vector<std::string> quantizer_nodes;
};

// Of each layer, by its name.
std::map<std::string, std::string*> details_of(QuantizedModel& result) {
  std::map<std::string, std::string*> details;
  for (LayerOutcome& layer : result.layers) details.emplace(layer.name, &layer.detail);
  return details;
}

Grids grids_of(const Quantizer& quantizer, const WeightMatrix& matrix) {
  const Shape shape{matrix.groups(), matrix.outputs(), 1};
  const auto by_output = [&](const Tensor& x) {
    return x.rank() == 0 ? row_major(broadcast_to(x, shape)) : reshape(x, shape);
  };
  return {by_output(quantizer.scale), by_output(quantizer.zero_point)};
}

// Notes the layers that ask and cannot be served.
Chosen choose_layers(QuantizedModel& result, const QuantizeOptions& options) {
  const GraphIndex floats(result.float_model.graph);
  const GraphIndex quantized(result.model.graph);
  std::map<std::string, const Node*> counterparts;
  for_each_node(result.model.graph, [&](const Node& node) { counterparts[node.name] = &node; });

  const auto details = details_of(result);
  Chosen chosen;
  for_each_node(result.float_model.graph, [&](const Node& node) {
    if (!result.awaiting_rounding.contains(node.name)) return;
    const RoundingMethod method = result.awaiting_rounding.at(node.name);
    const std::string objection = objection_to_solving(node, result.float_model.graph, floats);
    if (!objection.empty()) {
      *details.at(node.name) += describe_rounding(method, objection);
      return;
    }
    SolvableLayer layer = solvable_layer(node, floats, options.bias_correction);
    if (layer.bias) {
      // An Add that runs in integers rounds its constant by more than the correction.
      const Node& reader = *counterparts.at(layer.bias->reader);
      if (find_quantizer(quantized, reader.input(layer.bias->input))) layer.bias.reset();
    }
    const std::string& weight = counterparts.at(node.name)->inputs[1];
    const Quantizer quantizer = *find_quantizer(quantized, weight);
    chosen.layers.push_back({std::move(layer), method, format_of(quantizer),
                             grids_of(quantizer, *find_layer(node, floats)->matrix()),
                             /*has_rounded_input=*/true});
    chosen.quantizer_nodes.push_back(quantized.producer(weight)->name);
  });
  return chosen;
}

}  // namespace

std::vector<RoundingMethod> plan_rounding(QuantizedModel& result, const QuantizeOptions& options) {
  const auto details = details_of(result);
  std::vector<RoundingMethod> methods;
  for (const LayerToRound& job : choose_layers(result, options).layers) {
    *details.at(job.layer.node.name) += describe_rounding(job.method, "");
    methods.push_back(job.method);
  }
  return methods;
}

void run_rounding(QuantizedModel& result, const QuantizeOptions& options,
                  const StepContext& context, Aim aim) {
  const Chosen chosen = choose_layers(result, options);
  if (chosen.layers.empty()) return;
  const Model* reference = aim == Aim::kFloatModel ? &result.float_model : nullptr;
  const std::vector<RoundedLayer> rounded =
      round_layers(result.model, reference, chosen.layers, options.solver, context);
  const auto details = details_of(result);
  ConstantEditor editor(result.model);
  for (size_t i = 0; i < rounded.size(); ++i) {
    editor.set_input(chosen.quantizer_nodes[i], 0, rounded[i].weight);
    *details.at(chosen.layers[i].layer.node.name) += rounded[i].remark;
  }
  remove_unused(result.model);
}

void borrow_rounding(QuantizedModel& result, const QuantizeOptions& options, const Model& solved) {
  const Chosen chosen = choose_layers(result, options);
  const GraphIndex index(solved.graph);
  std::map<std::string, const Node*> nodes;
  for (const Node& node : solved.graph.nodes) nodes[node.name] = &node;
  const auto input_of = [&](const std::string& node, size_t input) {
    return nodes.contains(node) ? nodes.at(node)->input(input) : "";
  };
  ConstantEditor editor(result.model);
  for (size_t i = 0; i < chosen.layers.size(); ++i) {
    const SolvableLayer& layer = chosen.layers[i].layer;
    const std::string weight = input_of(layer.node.name, 1);
    const std::optional<Quantizer> grid = find_quantizer(index, weight);
    if (!grid) continue;
    const Tensor scale = grids_of(*grid, *WeightMatrix::of(layer.node, layer.weight.shape())).scale;
    if (scale.to_vector<float>() != chosen.layers[i].grids.scale.to_vector<float>()) continue;
    editor.set_input(chosen.quantizer_nodes[i], 0,
                     *index.constant(index.producer(weight)->inputs[0]));
    if (!layer.bias) continue;
    if (const Tensor* bias = index.constant(input_of(layer.bias->reader, layer.bias->input))) {
      editor.set_input(layer.bias->reader, layer.bias->input, *bias);
    }
  }
  remove_unused(result.model);
}

}  // namespace wring
