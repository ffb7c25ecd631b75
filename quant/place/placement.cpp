#include "quant/place/placement.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/graph/number_formats/small_floats.h"
#include "core/graph/quantizer.h"
#include "core/graph/row_rounding.h"
#include "core/tensor/finite.h"
#include "quant/place/fragile.h"

namespace wring {
namespace {

using Names = std::vector<std::string>;

// No trained bias comes near. To hold one in 32 bits, the weights would be rounded to nothing.
bool is_mask(const Tensor* bias) {
  constexpr double kLargestBias = 1e6;
  return bias != nullptr && !std::ranges::all_of(bias->to_vector<double>(), [](double value) {
           return std::abs(value) < kLargestBias;
         });
}

bool is_convolution(const Node& node) { return node.op == "Conv" || node.op == "ConvTranspose"; }

// NVFP4's blocks run along the inner axis of a matrix product; other nodes take fp8 in its place.
LayerSettings settings_of(const Node& node, const PlacementInput& input) {
  LayerSettings settings = input.selection.settings(node);
  if (settings.type != NumberType::kNvfp4) return settings;
  const std::optional<Layer> layer =
      is_convolution(node) ? std::nullopt : find_layer(node, input.index);
  const bool has_blocks = layer && layer->weight_input == 1 && layer->weight.rank() == 2 &&
                          node.integer("transA", 0) == 0 &&
                          layer->weight.dim(1 - output_axis(node)) % kNvfp4Block == 0;
  if (!has_blocks) settings.type = NumberType::kFp8;
  return settings;
}

class Placer {
 public:
  explicit Placer(const PlacementInput& input)
      : in_(input), index_(input.index), fragile_(find_fragile_nodes(input.model.graph, index_)) {}

  Placement place() && {
    for_each_node(in_.model.graph, [&](const Node& node) {
      if (is_product(node)) {
        place_product(node);
      } else if (in_.target.integer_ops.contains(node.op) && is_asked_for(node.op)) {
        place_weightless(node);
      } else if (has_unquantizable_weights(node, index_)) {
        const std::string exclusion = in_.selection.exclusion(node);
        result_.nodes.push_back({&node, exclusion.empty()
                                            ? "it has no float weights that the step's ops cover"
                                            : exclusion});
      }
    });
    for_each_node(in_.model.graph, [&](const Node& node) {
      if (!could_join(node)) return;
      if (in_.target.fuses_output_quantizer) {
        bridge(node);
      } else if (node.op == "Add" && in_.target.fuses_residual_add) {
        quantize_skip_connection(node);
      }
    });
    if (in_.target.rounds_wherever_scaled) round_wherever_scaled();
    share_grids_with_copies();
    for (auto& [name, placed] : result_.tensors) placed.is_dynamic &= !placed.replaces_float;
    for (PlacedNode& placed : result_.nodes) {
      if (placed.layer) placed.type = result_.tensors.at(placed.layer->data_name()).settings.type;
    }
    return std::move(result_);
  }

 private:
  bool is_listed(const std::string& op) const {
    return std::ranges::find(in_.options.ops, op) != in_.options.ops.end();
  }

  bool is_asked_for(const std::string& op) const {
    return in_.options.full || is_listed(op) || in_.target.always_integer_ops.contains(op);
  }

  bool is_float32(const std::string& tensor) const {
    if (const Tensor* constant = index_.constant(tensor)) {
      return constant->dtype() == DType::kFloat32;
    }
    const auto type = in_.model.types.find(tensor);
    return type != in_.model.types.end() && type->second.dtype == DType::kFloat32;
  }

  // Where a quantizer on the node's result goes: after a Relu or Clip, which the grid then does the
  // work of.
  const std::string& activated_output(const Node& node) const {
    const Node* next = index_.sole_consumer(node.outputs[0]);
    const bool is_absorbed = next != nullptr && clamp_bounds(*next, index_);
    return is_absorbed ? next->outputs[0] : node.outputs[0];
  }

  std::string unfitness(const Names& tensors) const {
    for (const std::string& tensor : tensors) {
      if (const auto found = in_.unfit.find(tensor); found != in_.unfit.end()) {
        return fmt::format("'{}' {}", tensor, found->second);
      }
    }
    return "";
  }

  Ranges ranges_of(const Node& node) const { return in_.selection.settings(node).ranges; }

  // Why the recipe keeps the node out of the integers, or "".
  std::string exclusion_of(const Node& node) const {
    std::string exclusion = in_.selection.exclusion(node);
    return exclusion.empty() && ranges_of(node) == Ranges::kNone ? "its activations are spared"
                                                                 : exclusion;
  }

  std::string objection_to_product(const Node& node, const std::optional<Layer>& layer) const {
    if (std::string exclusion = exclusion_of(node); !exclusion.empty()) return exclusion;
    const std::string op =
        layer && layer->is_depthwise() ? "DepthwiseConv" : in_.selection.original_op(node);
    if (!is_listed(op)) return op + " is not among the step's ops";
    if (node.op == "ConvTranspose" && !in_.target.has_integer_conv_transpose) {
      return fmt::format("{} has no integer ConvTranspose", in_.target.name);
    }
    if (reads_rounded_table(node, index_)) return "it reads the codes of a quantized table";
    if (has_dequantized_weights(node, index_)) return "it is already quantized";
    if (!layer && is_convolution(node)) return "its weights are not constant";
    if (!layer && !in_.options.attention) {
      return "it multiplies two activations; attention: true quantizes these";
    }
    if (layer && layer->weight_input == 0 && ranges_of(node) == Ranges::kDynamic) {
      return "dynamic activations need the weights as the second operand";
    }
    const std::string& operand = node.inputs[layer ? layer->weight_input : 1];
    if (layer && index_.constant(operand) == nullptr) return "an earlier step quantized it";
    if (!is_float32(operand)) return "it does not compute in float32";
    if (layer && !is_finite(layer->weight)) return "its weights are empty or not finite";
    if (in_.target.stores_integer_bias && is_mask(index_.constant(node.input(2)))) {
      return "its bias holds values as large as a mask's";
    }
    return "";
  }

  void place_product(const Node& node) {
    const std::optional<Layer> layer = find_layer(node, index_);
    const Names operands =
        layer ? Names{node.inputs[layer->data_input]} : Names{node.inputs[0], node.inputs[1]};
    const std::string objection = objection_to_product(node, layer);
    const bool rounds_output = is_convolution(node) && ranges_of(node) != Ranges::kDynamic;
    if (settle(node, objection, operands, rounds_output)) result_.nodes.back().layer = layer;
  }

  void place_weightless(const Node& node) {
    if (!is_float32(node.outputs[0])) return;
    std::string objection = exclusion_of(node);
    if (const auto found = fragile_.find(node.name); objection.empty() && found != fragile_.end()) {
      objection = found->second;
    }
    settle(node, objection, node.inputs, true);
  }

  // Records the node, and quantizes it unless there is an objection or one of its tensors is unfit.
  bool settle(const Node& node, std::string objection, const Names& operands,
              bool may_quantize_output) {
    const bool quantizes_output = may_quantize_output && in_.target.fuses_output_quantizer &&
                                  !in_.selection.settings(node).has_small_floats();
    if (objection.empty()) objection = unfitness(operands);
    if (objection.empty() && quantizes_output) objection = unfitness({activated_output(node)});
    result_.nodes.push_back({&node, objection});
    if (!objection.empty()) return false;

    integer_nodes_.insert(&node);
    for (const std::string& operand : operands) read_quantized(node, operand);
    if (quantizes_output) replace_float(node, activated_output(node));
    return true;
  }

  // Of a tensor's readers, the one that wants most bits decides its settings.
  void read_quantized(const Node& node, const std::string& tensor) {
    PlacedTensor& placed = result_.tensors[tensor];
    const LayerSettings settings = settings_of(node, in_);
    if (!placed.readers.empty() &&
        settings.has_small_floats() != placed.settings.has_small_floats()) {
      throw InputError(
          "'{}' and '{}' both read '{}', which cannot be both {} and {}; make `overrides` give "
          "them one `type`",
          *placed.readers.begin(), node.name, tensor, name_of(placed.settings.type),
          name_of(settings.type));
    }
    if (placed.readers.empty() ||
        bits_of_activations(settings) > bits_of_activations(placed.settings)) {
      placed.settings = settings;
    }
    placed.is_dynamic = (placed.readers.empty() || placed.is_dynamic) &&
                        settings.ranges == Ranges::kDynamic && find_layer(node, index_);
    placed.readers.insert(node.name);
  }

  // A tensor that no layer reads is quantized only for the runtime's sake, so it gets all 8 bits.
  PlacedTensor& add_for_runtime(const Node& node, const std::string& tensor) {
    const auto [placed, is_new] = result_.tensors.try_emplace(tensor);
    if (is_new) {
      placed->second.settings = settings_of(node, in_);
      placed->second.settings.activation_bits = 8;
    }
    placed->second.is_dynamic = false;
    return placed->second;
  }

  void replace_float(const Node& node, const std::string& tensor) {
    PlacedTensor& placed = add_for_runtime(node, tensor);
    placed.replaces_float = true;
    placed.maker = node.name;
  }

  // The node that copied values into `tensor`, if one did, from a tensor of the same graph.
  const Node* mover(const std::string& tensor) const {
    const Node* node = index_.producer(tensor);
    const bool moves = node != nullptr && only_moves_values(*node) &&
                       (node->op == "Split" || node->outputs[0] == tensor) &&
                       index_.scope(node->inputs[0]) == index_.scope(tensor);
    return moves ? node : nullptr;
  }

  bool has_only_integers(const std::string& tensor) const {
    const auto placed = result_.tensors.find(tensor);
    if (placed != result_.tensors.end() && placed->second.replaces_float) return true;
    const Node* node = mover(tensor);
    return node != nullptr && has_only_integers(node->inputs[0]);
  }

  bool feeds_quantizer(const std::string& tensor) const {
    return result_.tensors.contains(tensor) ||
           std::ranges::any_of(index_.uses(tensor), [&](const GraphIndex::Use& use) {
             return use.input == 0 && only_moves_values(*use.node) &&
                    feeds_quantizer(use.node->outputs[0]);
           });
  }

  bool could_join(const Node& node) const {
    return in_.target.integer_ops.contains(node.op) && !integer_nodes_.contains(&node) &&
           exclusion_of(node).empty() && !in_.selection.settings(node).has_small_floats();
  }

  // Whether the node stands between quantizers, alone or with the integer operators after it, once
  // its input `joined` is in integers.
  bool can_bridge(const Node& node, const std::string& joined) const {
    const auto quantized = [&](const std::string& tensor) {
      return tensor == joined || result_.tensors.contains(tensor) || has_only_integers(tensor);
    };
    const std::string& output = activated_output(node);
    if (fragile_.contains(node.name) || !std::ranges::all_of(node.inputs, quantized) ||
        !unfitness(node.inputs).empty() || !unfitness({output}).empty()) {
      return false;
    }
    const Node* next = index_.sole_consumer(output);
    return feeds_quantizer(output) ||
           (next != nullptr && could_join(*next) && can_bridge(*next, output));
  }

  // Keeps a chain of integer layers unbroken through, say, a residual Add and the pooling after it.
  void bridge(const Node& node) {
    const auto joined = std::ranges::find_if(
        node.inputs, [&](const std::string& tensor) { return has_only_integers(tensor); });
    if (joined == node.inputs.end() || !can_bridge(node, *joined)) return;
    for (const std::string& input : node.inputs) {
      add_for_runtime(node, input).readers.insert(node.name);
    }
    replace_float(node, activated_output(node));
  }

  // With only its other input quantized, the runtime adds that into the convolution's accumulator.
  void quantize_skip_connection(const Node& add) {
    for (const size_t main : {0, 1}) {
      const Node* producer = index_.producer(add.inputs[main]);
      const std::string& skip = add.inputs[1 - main];
      if (integer_nodes_.contains(producer) && producer->op == "Conv" &&
          index_.sole_consumer(add.inputs[main]) == &add && index_.constant(skip) == nullptr &&
          !in_.unfit.contains(skip)) {
        add_for_runtime(add, skip).readers.insert(add.name);
        return;
      }
    }
  }

  // Whether an integer convolution gives it, through the activation or the Add that it fuses.
  bool is_fused_result(const std::string& tensor, bool may_activate = true) const {
    static const std::set<std::string> kActivations{"Clip",      "Gelu", "HardSigmoid", "HardSwish",
                                                    "LeakyRelu", "Relu", "Sigmoid",     "Tanh"};
    const Node* node = index_.producer(tensor);
    if (node == nullptr) return false;
    if (node->op == "Conv") return integer_nodes_.contains(node);
    const bool is_fused = node->op == "Add" || (may_activate && kActivations.contains(node->op));
    return is_fused && std::ranges::any_of(node->inputs, [&](const std::string& input) {
             return index_.sole_consumer(input) == node && is_fused_result(input, false);
           });
  }

  void round_wherever_scaled() {
    for (auto& [name, placed] : result_.tensors) placed.replaces_float |= is_fused_result(name);
    for (const PlacedNode& each : result_.nodes) {
      const Node& node = *each.node;
      if (!each.left_float.empty() || !in_.target.always_integer_ops.contains(node.op) ||
          in_.unfit.contains(node.outputs[0])) {
        continue;
      }
      replace_float(node, node.outputs[0]);
      result_.tensors.at(node.outputs[0]).copy_of = node.inputs[0];
    }
  }

  // With one grid on both sides of a MaxPool or Reshape, values are rounded once, and the runtime
  // moves the integers themselves.
  void share_grids_with_copies() {
    Names ends;
    for (const auto& [name, placed] : result_.tensors) {
      if (!placed.replaces_float && has_only_integers(name)) ends.push_back(name);
    }
    for (const std::string& end : ends) {
      const LayerSettings settings = result_.tensors.at(end).settings;
      for (std::string copy = end; !result_.tensors.at(copy).replaces_float;) {
        const std::string& source = mover(copy)->inputs[0];
        result_.tensors.at(copy).replaces_float = true;
        result_.tensors.at(copy).copy_of = source;
        result_.tensors.try_emplace(source, PlacedTensor{settings});
        copy = source;
      }
    }
  }

  const PlacementInput& in_;
  const GraphIndex& index_;
  const std::unordered_map<std::string, std::string> fragile_;
  std::set<const Node*> integer_nodes_;
  Placement result_;
};

}  // namespace

Placement place_quantizers(const PlacementInput& input) { return Placer(input).place(); }

NumberFormat weight_format(const PlacedNode& placed, const PlacementInput& input) {
  LayerSettings settings = input.selection.settings(*placed.node);
  if (settings.has_small_floats()) settings.type = placed.type;
  const Target& target = input.target;
  const Layer& layer = *placed.layer;
  // A runtime's depthwise kernels serve only one filter a channel.
  const bool is_plain_depthwise =
      layer.is_depthwise() && layer.weight.dim(0) == placed.node->integer("group", 1);
  // With signed data the runtime fuses this product, and then fails on a scale for each row.
  const bool is_fused_first_operand = layer.weight_input == 0 && target.quantizes_float_layers &&
                                      target.activation_type == DType::kInt8;
  const bool per_channel =
      settings.per_channel && !is_fused_first_operand &&
      (placed.node->op != "ConvTranspose" || target.conv_transpose_per_channel);
  int64_t limit = (int64_t{1} << (settings.weight_bits - 1)) - 1;
  if (settings.type == NumberType::kInt8 && !input.options.full_weight_range) {
    limit =
        std::min(limit, is_plain_depthwise ? target.depthwise_weight_limit : target.weight_limit);
  }
  NumberFormat format = settings.has_small_floats() ? find_number_format(name_of(settings.type))
                                                    : balanced_format(limit);
  if (settings.type == NumberType::kNvfp4) format.inner_axis = 1 - output_axis(*placed.node);
  if (!per_channel || !layer.channel_axis()) format.block = NumberFormat::kWholeTensor;
  format.clips = settings.clip_weights;
  return format;
}

}  // namespace wring
