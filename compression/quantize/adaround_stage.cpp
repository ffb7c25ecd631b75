#include "compression/quantize/adaround_stage.h"

#include <algorithm>

#include "compression/layerwise/layer_solving.h"
#include "core/graph/edit.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/round/adaround.h"

namespace wring {
namespace {

// Enough for the products to run at full speed.
constexpr int64_t kAdaRoundOutputsPerTask = 256;

// The layers to solve, and beside each its grid.
struct Chosen {
  std::vector<SolvableLayer> layers;
  std::vector<Quantizer> grids;
  std::vector<std::string> quantizer_nodes;
};

void note_rounding(QuantizedModel& result, const std::string& layer, const std::string& objection) {
  std::ranges::find(result.layers, layer, &LayerOutcome::name)->detail +=
      describe_rounding("AdaRound", objection);
}

// Notes the layers that ask and cannot be served.
Chosen choose_layers(QuantizedModel& result, const QuantizeOptions& options) {
  const GraphIndex floats(result.float_model.graph);
  const GraphIndex quantized(result.model.graph);
  std::map<std::string, const Node*> counterparts;
  for_each_node(result.model.graph, [&](const Node& node) { counterparts[node.name] = &node; });

  Chosen chosen;
  for_each_node(result.float_model.graph, [&](const Node& node) {
    if (!result.awaiting_adaround.contains(node.name)) return;
    const std::string objection = objection_to_solving(node, result.float_model.graph, floats);
    if (!objection.empty()) {
      note_rounding(result, node.name, objection);
      return;
    }
    SolvableLayer layer = solvable_layer(node, floats, options.bias_correction);
    if (layer.bias) {
      // An Add that runs in integers rounds its constant by more than the correction.
      const Node& reader = *counterparts.at(layer.bias->reader);
      if (find_quantizer(quantized, reader.input(layer.bias->input))) layer.bias.reset();
    }
    const std::string& weight = counterparts.at(node.name)->inputs[1];
    chosen.layers.push_back(std::move(layer));
    chosen.grids.push_back(*find_quantizer(quantized, weight));
    chosen.quantizer_nodes.push_back(quantized.producer(weight)->name);
  });
  return chosen;
}

}  // namespace

int plan_adaround(QuantizedModel& result, const QuantizeOptions& options) {
  const Chosen chosen = choose_layers(result, options);
  for (const SolvableLayer& layer : chosen.layers) note_rounding(result, layer.node.name, "");
  return count_rounds(chosen.layers.size(), options.solver);
}

void run_adaround(QuantizedModel& result, const QuantizeOptions& options,
                  const StepContext& context, Aim aim) {
  const Chosen chosen = choose_layers(result, options);
  if (chosen.layers.empty()) return;
  const auto solve = [&](size_t layer, int64_t first, const Reconstruction& problem) {
    const Shape& shape = problem.weights().shape();
    const Quantizer& grid = chosen.grids[layer];
    const Tensor scale = grid.scale.rank() == 0
                             ? grid.scale
                             : slice(reshape(grid.scale, {shape[0], -1, 1}), 1, first, shape[1]);
    return Tensors{adaround(problem, scale, grid.codes, options.adaround_iterations) * scale};
  };
  const Model* reference = aim == Aim::kFloatModel ? &result.float_model : nullptr;
  const std::vector<LayerSolution> solutions =
      solve_layers(result.model, reference, chosen.layers, {kAdaRoundOutputsPerTask, solve},
                   options.solver, context);
  for (size_t i = 0; i < solutions.size(); ++i) {
    set_constant_input(result.model, chosen.quantizer_nodes[i], 0, solutions[i].weight);
    note_rounding(result, chosen.layers[i].node.name, solutions[i].failure);
  }
  remove_unused(result.model);
}

void borrow_rounding(QuantizedModel& result, const QuantizeOptions& options, const Model& solved) {
  const Chosen chosen = choose_layers(result, options);
  const GraphIndex index(solved.graph);
  const auto input_of = [&](const std::string& node, size_t input) {
    const auto found = std::ranges::find(solved.graph.nodes, node, &Node::name);
    return found == solved.graph.nodes.end() ? "" : found->input(input);
  };
  for (size_t i = 0; i < chosen.layers.size(); ++i) {
    const SolvableLayer& layer = chosen.layers[i];
    const std::string weight = input_of(layer.node.name, 1);
    const std::optional<Quantizer> grid = find_quantizer(index, weight);
    if (!grid || grid->scale.to_vector<float>() != chosen.grids[i].scale.to_vector<float>())
      continue;
    set_constant_input(result.model, chosen.quantizer_nodes[i], 0,
                       *index.constant(index.producer(weight)->inputs[0]));
    if (!layer.bias) continue;
    if (const Tensor* bias = index.constant(input_of(layer.bias->reader, layer.bias->input))) {
      set_constant_input(result.model, layer.bias->reader, layer.bias->input, *bias);
    }
  }
  remove_unused(result.model);
}

}  // namespace wring
