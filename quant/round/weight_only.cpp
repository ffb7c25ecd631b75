#include "quant/round/weight_only.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/graph/edit.h"
#include "core/graph/packed/unpack_node.h"
#include "core/graph/row_rounding.h"
#include "core/graph/selection.h"
#include "core/runtime/preparation.h"
#include "core/tensor/finite.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "quant/place/given_forms.h"
#include "quant/place/language_layers.h"
#include "quant/place/shared_weights.h"
#include "quant/round/reconstruction.h"
#include "quant/transform/smoothing.h"

namespace wring {
namespace {

// The nodes that bring a constant to a layer, from the layer backwards, and that constant's name.
struct WeightPath {
  std::vector<std::string> nodes;
  std::string constant;
};

WeightPath follow_weight(const Node& layer, const GraphIndex& index) {
  WeightPath path{.constant = layer.inputs[1]};
  for (const Node* node = index.producer(path.constant); node != nullptr && only_rearranges(*node);
       node = index.producer(path.constant)) {
    path.nodes.push_back(node->name);
    path.constant = node->inputs[0];
  }
  return path;
}

bool is_table(const std::string& tensor, const GraphIndex& index) {
  return std::ranges::any_of(index.uses(tensor), [&](const GraphIndex::Use& use) {
    return use.input == 0 && (use.node->op == "Gather" || (only_rearranges(*use.node) &&
                                                           is_table(use.node->outputs[0], index)));
  });
}

// What can be said before the weights are folded.
std::string objection_to_source(const Node& node, const GraphIndex& index) {
  if (reads_rounded_table(node, index)) return "quantize_embeddings quantized it with its table";
  const std::string source = follow_weight(node, index).constant;
  if (index.constant(source) != nullptr && is_table(source, index)) {
    return "it is tied to a table, which would be stored twice; quantize_embeddings takes both";
  }
  return has_dequantized_weights(node, index) || packed_weights(node, index)
             ? "it is already quantized"
             : "";
}

std::string objection_to_layer(const Node& node, const GraphIndex& index,
                               const WeightOnlyOptions& options) {
  if (node.op == "ConvTranspose") return "quantize_weights does not cover ConvTranspose";
  const std::optional<Layer> layer = find_layer(node, index);
  if (!layer) return node.op == "Conv" ? "its weights are not constant" : "it has no weights";
  if (index.constant(node.inputs[layer->weight_input]) == nullptr) {
    return "an earlier step quantized it";
  }
  const std::string op = layer->is_depthwise() ? "DepthwiseConv" : node.op;
  if (std::ranges::find(options.ops, op) == options.ops.end()) {
    return op + " is not among the step's ops";
  }
  if (layer->weight_input != 1) return "its weights are the first operand";
  // DequantizeLinear gives no other type.
  if (compute_type(layer->weight.dtype()) != DType::kFloat32) {
    return "it does not compute in float32, float16 or bfloat16";
  }
  if (!is_finite(layer->weight)) return "its weights are empty or not finite";
  return layer->matrix() ? "" : "its weights are not a matrix";
}

std::string objection_to_blocks(const Node& node, const Tensor& weight, int64_t block,
                                const Target& target) {
  if (block == 0) return "";
  if (node.op == "Conv" && !target.takes_blocked_filters) {
    return fmt::format("{} takes blocks only in matrix products; an override can give it 8 bits",
                       target.name);
  }
  const int64_t inputs = weight.dim(input_axis(node));
  if (inputs % block == 0 || target.takes_ragged_blocks) return "";
  return fmt::format(
      "{} takes only whole blocks, and {} does not divide its {} inputs; an override can give it "
      "other `bits` or another `block`",
      target.name, block, inputs);
}

std::string describe(const NumberFormat& format) {
  if (format.is_small_float()) return format.name + " weights, per channel";
  return fmt::format(
      "{}-bit {} weights, {}", format.bits,
      format.symmetry == Symmetry::kAsymmetric ? "asymmetric" : "symmetric",
      format.block == 0 ? "per channel" : fmt::format("in blocks of {}", format.block));
}

// Returns, by layer, why it is left alone and its weights were not folded.
std::map<std::string, std::string> fold_weights(Model& model, const Exclusions& exclusions) {
  merge_shared_weights(model);
  const GraphIndex index(model.graph);
  std::map<std::string, std::string> objections;
  NameSet foldable;
  for_each_node(model.graph, [&](const Node& node) {
    if (!is_product(node)) return;
    std::string objection = exclusions.exclusion(node);
    if (objection.empty()) objection = objection_to_source(node, index);
    if (objection.empty()) {
      for (const std::string& name : follow_weight(node, index).nodes) foldable.insert(name);
    } else {
      objections[node.name] = objection;
    }
  });
  FoldingRules rules{.may_fold = [&](const Node& node) { return foldable.contains(node.name); },
                     .compact = true};
  for_each_graph(model.graph, [&](const Graph& graph) {
    rules.kept.insert(graph.outputs.begin(), graph.outputs.end());
  });
  evaluate_constants(model, rules);
  return objections;
}

// By layer, for a language model's head and routers that have no bits of their own.
std::map<std::string, LayerRole> protected_roles(const Graph& graph, const GraphIndex& index,
                                                 const Selection<WeightOnlySettings>& selection) {
  std::map<std::string, LayerRole> roles;
  const std::vector<LanguageLayer> layers = find_language_layers(graph, index);
  if (layers.empty() || layers.back().role != LayerRole::kHead) return roles;
  for (const LanguageLayer& layer : layers) {
    if (!selection.settings(*layer.node).has_own_bits) roles[layer.node->name] = layer.role;
  }
  return roles;
}

void spare_routers(const std::map<std::string, LayerRole>& roles,
                   std::map<std::string, std::string>& objections) {
  for (const auto& [name, role] : roles) {
    if (role == LayerRole::kRouter) objections.try_emplace(name, kWhyRoutersStayFloat);
  }
}

std::map<std::string, const Node*> nodes_by_name(const Graph& graph) {
  std::map<std::string, const Node*> nodes;
  for_each_node(graph, [&](const Node& node) { nodes[node.name] = &node; });
  return nodes;
}

}  // namespace

WeightOnlyPlan plan_weight_only(Model& model, const WeightOnlyOptions& options,
                                const Target& target) {
  const Selection<WeightOnlySettings> selection(model, options);
  std::map<std::string, std::string> objections = fold_weights(model, selection);
  adopt_rounding_pairs(model);
  narrow_double_layers(model, selection);
  const GraphIndex index(model.graph);
  WeightOnlyPlan plan{selection};
  std::map<std::string, LayerRole> roles = protected_roles(model.graph, index, selection);
  spare_routers(roles, objections);
  for_each_node(model.graph, [&](const Node& node) {
    if (has_unquantizable_weights(node, index)) {
      plan.outcomes.push_back({node.name, node.op, false,
                               "quantize_weights covers only convolutions and matrix products"});
    }
    if (!is_product(node)) return;
    std::string objection = objections[node.name];
    if (objection.empty()) objection = objection_to_layer(node, index, options);
    if (!objection.empty()) {
      plan.outcomes.push_back({node.name, node.op, false, objection});
      return;
    }

    const Tensor& weight = *index.constant(node.inputs[1]);
    auto [format, rounding, has_own_bits] = selection.settings(node);
    const bool is_raised =
        roles[node.name] == LayerRole::kHead && format.bits < options.head_format.bits;
    if (is_raised) format = options.head_format;
    format.scale_type = weight.dtype();
    // Each tap has its own blocks, so short ones would take more room than they save.
    if (node.op == "Conv" && weight.dim(1) < format.block &&
        target.blocks_at(format.bits).allowed.contains(0)) {
      format.block = 0;
    }
    objection = objection_to_blocks(node, weight, format.block, target);
    if (!objection.empty()) {
      plan.outcomes.push_back({node.name, node.op, false, objection});
      return;
    }
    std::string detail = describe(format);
    if (is_raised) detail += ", to protect the logits";
    if (rounding != RoundingMethod::kNearest) {
      objection = objection_to_solving(node, model.graph, index);
      if (!objection.empty()) {
        detail += describe_rounding(rounding, objection);
        rounding = RoundingMethod::kNearest;
      }
    }
    plan.layers.push_back({node, weight, format, rounding, plan.outcomes.size()});
    plan.outcomes.push_back({node.name, node.op, true, detail});
  });
  return plan;
}

void smooth_weight_only(Model& model, WeightOnlyPlan& plan, const WeightOnlyOptions& options,
                        const Collect& collect, const Divide& divide) {
  if (options.smooth.scope == Smoothing::kNone) return;
  const GraphIndex index(model.graph);
  SmoothingProblem problem{model, index, plan.exclusions, options.smooth,
                           options.settings.rounding != RoundingMethod::kNearest};
  std::map<std::string, const Node*> nodes = nodes_by_name(model.graph);
  for (const WeightOnlyLayer& layer : plan.layers) {
    problem.layers[nodes.at(layer.node.name)] = layer.format;
    ++problem.activations[layer.node.inputs[0]].readers;
  }
  std::vector<StatsRequest> requests;
  for (const SmoothingSite& site : find_smoothing_sites(problem)) {
    requests.push_back({.tensor = site.tensor, .channel_axis = site.axis, .channel_spread = true});
  }
  if (requests.empty()) return;
  Observations seen{.stats = collect(model, requests)};
  for (const StatsRequest& request : requests) {
    if (seen.stats.contains(request.tensor))
      seen.channel_axes[request.tensor] = *request.channel_axis;
  }

  Smoothed smoothed = smooth(problem, divide, seen);
  model = std::move(smoothed.model);
  const GraphIndex after(model.graph);
  nodes = nodes_by_name(model.graph);
  for (WeightOnlyLayer& layer : plan.layers) {
    layer.node = *nodes.at(layer.node.name);
    layer.weight = *after.constant(layer.node.inputs[1]);
    if (smoothed.remarks.contains(layer.node.name)) {
      plan.outcomes[layer.outcome].detail += "; " + smoothed.remarks.at(layer.node.name);
    }
  }
}

void insert_weight_quantizers(Model& model, const std::map<std::string, Quantizer>& quantizers) {
  std::map<std::pair<std::string, const Storage*>, std::string> outputs;
  NameMaker names(model.graph);
  // Beside its constant, a quantizer is within reach of every layer that reads that.
  std::map<std::string, std::vector<std::pair<std::string, Quantizer>>> wanted;
  for_each_node(model.graph, [&](Node& node) {
    const auto found = quantizers.find(node.name);
    if (found == quantizers.end()) return;
    std::string& weight = node.inputs[1];
    std::string& output = outputs[{weight, found->second.scale.storage().get()}];
    if (output.empty()) {
      output = names.make(weight + "/quantized");
      wanted[weight].emplace_back(output, found->second);
    }
    weight = output;
  });
  for_each_graph(model.graph, [&](Graph& graph) {
    for (const auto& [weight, entries] : wanted) {
      if (!graph.constants.contains(weight)) continue;
      for (const auto& [output, quantizer] : entries) {
        add_quantizer(graph, names, weight, output, quantizer);
      }
    }
  });
  sort_nodes(model.graph);
  remove_unused(model);
}

void keep_unfused(Model& model, const std::set<std::string>& layers) {
  std::set<std::string> weights;
  for_each_node(model.graph, [&](const Node& node) {
    if (layers.contains(node.name)) weights.insert(node.inputs[1]);
  });
  for_each_node(model.graph, [&](Node& node) {
    if (is_quantizer(node) && weights.contains(node.outputs[0])) {
      node.attributes[kUnfusedAttribute] = int64_t{1};
    }
  });
}

}  // namespace wring
