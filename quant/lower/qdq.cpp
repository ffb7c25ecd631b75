#include "quant/lower/qdq.h"

#include <algorithm>
#include <cmath>

#include "core/base/text.h"
#include "core/files/fused_domain.h"
#include "core/files/onnx.h"
#include "core/graph/index.h"
#include "core/graph/quantizer.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/formats/grid.h"
#include "quant/layer.h"
#include "quant/lower/dynamic.h"
#include "quant/lower/global_pools.h"
#include "quant/lower/optimizer_guards.h"
#include "quant/lower/rewriting.h"
#include "quant/lower/single_copies.h"
#include "quant/lower/small_floats.h"
#include "quant/lower/stored_weights.h"
#include "quant/round/weight_only.h"

namespace wring {
namespace {

// Half of int32's range; the other half is for the products that are added to a bias.
constexpr double kLargestBiasCode = 1 << 30;

std::map<std::string, Attribute> axis_of(const Tensor& scale, int64_t axis) {
  if (scale.rank() == 0) return {};
  return {{"axis", axis}};
}

// Coarsens the scales of filters so small that their bias would not fit. Returns whether it did.
bool make_room_for_bias(Quantizer& weights, float input_scale, const std::vector<float>& bias) {
  std::vector<float> scales = weights.scale.to_vector<float>();
  bool changed = false;
  for (size_t channel = 0; channel < bias.size(); ++channel) {
    float& scale = scales[channel % scales.size()];
    const auto least = static_cast<float>(std::abs(bias[channel]) / input_scale / kLargestBiasCode);
    changed = changed || scale < least;
    scale = std::max(scale, least);
  }
  weights.scale = Tensor::of(weights.scale.shape(), scales);
  return changed;
}

void write_integer_bias(Node& node, const GraphIndex& before, Writer& writer) {
  const std::optional<Layer> layer = find_layer(node, before);
  if (!layer || node.input(2).empty()) return;
  const std::optional<Quantizer> data = find_quantizer(before, node.inputs[0]);
  std::optional<Quantizer> weights = find_quantizer(before, node.inputs[1]);
  const Tensor bias = layer->bias(before);
  if (!data || !weights || !bias.defined()) return;
  if (format_of(*data).is_small_float() || format_of(*weights).is_small_float()) return;

  const auto input_scale = data->scale.item<float>();
  if (make_room_for_bias(*weights, input_scale, bias.to_vector<float>())) {
    const std::string& weight = before.producer(node.inputs[1])->inputs[0];
    node.inputs[1] = writer.fresh(weight + "/quantized");  // other layers keep the finer scales
    writer.quantizer(weight, node.inputs[1], *weights);
  }
  const Tensor scale = weights->scale * data->scale;
  const Tensor codes =
      map(MapOp::kRound, cast(bias, DType::kFloat64) / cast(scale, DType::kFloat64));
  const std::string name = node.name + "/bias";
  node.inputs[2] = writer.node("DequantizeLinear",
                               {writer.constant(name + "/codes", cast(codes, DType::kInt32)),
                                writer.constant(name + "/scale", scale)},
                               writer.fresh(name + "/quantized"), axis_of(scale, 0));
}

// A one-input Sum changes nothing, but hides the quantizer from the runtime, which would otherwise
// take the layer for one that lacks only its weights' quantizer, and add that.
void shield_float_layer(Node& node, const std::set<std::string>& folded, const GraphIndex& before,
                        Writer& writer) {
  if (!is_product(node) || node.op == "MatMul") return;
  if (before.constant(node.inputs[1]) == nullptr && !folded.contains(node.inputs[1])) return;
  if (!comes_from_quantizer(node.inputs[0], before)) return;
  node.inputs[0] = writer.node("Sum", {node.inputs[0]}, writer.fresh(node.name + "/float_input"));
}

// The runtime would fuse the product with its weights into a kernel that rounds its input to 8
// bits.
void shield_wide_product(Node& node, const GraphIndex& before, Writer& writer) {
  if (node.op != "MatMul" && node.op != "Gemm") return;
  const std::optional<Quantizer> data = find_quantizer(before, node.inputs[0]);
  if (!data || format_of(*data).bits <= 8) return;
  node.inputs[1] = writer.node("Sum", {node.inputs[1]}, writer.fresh(node.name + "/float_weights"));
}

// What an activation's QuantizeLinear reads, and the codes that a Clip after it keeps.
struct Rounding {
  std::string input;
  IntegerRange codes;
};

// A layer fuses across a Relu or Clip only if the quantizer's type saturates at its bounds.
// Rounding is monotonic, so any other can as well clamp the codes.
Rounding bypass_clamp(const std::string& tensor, const Quantizer& quantizer, DType type,
                      const GraphIndex& index, const Target& target) {
  Rounding as_it_is{tensor, quantizer.codes};
  const Node* clamp = index.producer(tensor);
  const auto bounds = clamp != nullptr ? clamp_bounds(*clamp, index) : std::nullopt;
  // No runtime clips 16-bit codes.
  if (!bounds || index.sole_consumer(tensor) == nullptr || format_of(quantizer).bits > 8)
    return as_it_is;
  const Node* layer = index.producer(clamp->inputs[0]);
  const bool must_fuse = target.quantizes_float_layers && layer != nullptr &&
                         comes_from_quantizer(layer->input(0), index);
  if (!must_fuse && quantizer.codes == range_of(type)) return as_it_is;

  const Grid grid = as_grid(quantizer);
  const auto codes_within = [&](const IntegerRange& limits) {
    const auto code = [&](double value) {
      return static_cast<int64_t>(
          std::clamp(std::nearbyint(static_cast<float>(value) / grid.scale) +
                         static_cast<float>(grid.zero_point),
                     static_cast<float>(limits.lowest), static_cast<float>(limits.highest)));
    };
    return IntegerRange{code(bounds->low), code(bounds->high)};
  };
  if (codes_within(range_of(type)) == range_of(type)) return as_it_is;
  return {clamp->inputs[0], codes_within(grid.codes)};
}

std::string write_activation_codes(const std::string& name, const Rounding& rounding, DType type,
                                   const std::string& scale, const std::string& zero,
                                   Writer& writer) {
  std::string codes =
      writer.node("QuantizeLinear", {rounding.input, scale, zero}, writer.fresh(name + "/codes"));
  if (rounding.codes == range_of(type)) return codes;
  // Clipping the integers, not the floats, leaves the layer before free to fuse with its quantizer.
  const auto bound = [&](const char* suffix, int64_t code) {
    return writer.constant(name + suffix, cast(Tensor::scalar(code), type));
  };
  return writer.node(
      "Clip",
      {codes, bound("/lowest", rounding.codes.lowest), bound("/highest", rounding.codes.highest)},
      writer.fresh(name + "/clipped"));
}

void write_pair(Node& node, const GraphIndex& before, Writer& writer, const Target& target) {
  if (!is_quantizer(node)) return;
  const std::string& input = node.inputs[0];
  const Quantizer quantizer = *find_quantizer(before, node.outputs[0]);
  const NumberFormat format = format_of(quantizer);
  if (format.is_small_float()) return write_small_floats(node, before, writer, target);
  const DType byte = quantizer.codes.lowest < 0 ? DType::kInt8 : DType::kUInt8;
  const DType type = format.bits > 8 ? format.packed_type() : byte;
  const std::string scale = writer.constant(input + "/scale", quantizer.scale);
  const std::string zero = writer.constant(input + "/zero_point", cast(quantizer.zero_point, type));
  const auto axis = axis_of(quantizer.scale, quantizer.axis);

  std::string codes;
  const Tensor* constant = before.constant(input);
  if (constant == nullptr) {
    codes = write_activation_codes(input, bypass_clamp(input, quantizer, type, before, target),
                                   type, scale, zero, writer);
  } else if (target.stores_float_weights) {
    // Already on the grid, so that the runtime arrives at our codes.
    const std::string rounded =
        writer.constant(input + "/rounded", quantized_values(*constant, quantizer));
    codes =
        writer.node("QuantizeLinear", {rounded, scale, zero}, writer.fresh(input + "/codes"), axis);
  } else {
    codes = writer.codes(input, quantized_codes(*constant, quantizer), type,
                         is_packed(quantizer, target));
  }
  writer.node("DequantizeLinear", {codes, scale, zero}, node.outputs[0], axis);
  node.outputs.clear();
}

int64_t opset_for_quantizers(const Model& model, const Target& target) {
  const GraphIndex index(model.graph);
  int64_t opset = 0;
  for_each_node(model.graph, [&](const Node& node) {
    if (!is_quantizer(node)) return;
    const Quantizer quantizer = *find_quantizer(index, node.outputs[0]);
    const NumberFormat format = format_of(quantizer);
    if (format.is_small_float()) {
      opset = std::max(opset, format.bits == 4 ? kOpsetWithFp4 : kOpsetWithFp8);
    } else if (format.bits > 8 ||
               (index.constant(node.inputs[0]) != nullptr && is_packed(quantizer, target))) {
      opset = std::max(opset, kOpsetWithInt4);
    }
  });
  return opset;
}

bool has_quantizers(const Model& model) {
  bool found = false;
  for_each_node(model.graph, [&](const Node& node) { found = found || is_quantizer(node); });
  return found;
}

}  // namespace

void lower_to_qdq(Model& model, const Target& target) {
  if (target.rounds_wherever_scaled && has_quantizers(model)) write_global_pools_as_means(model);
  const std::set<std::string> folded = lower_stored_weights(model);
  lower_weight_only(model, target);
  const bool shares_copies =
      target.folds_scaled_codes && (!folded.empty() || has_quantizers(model));
  const std::set<std::string> settled = find_settled_constants(model);
  raise_opset(model, opset_for_quantizers(model, target));
  lower_dynamic_layers(model, target);
  rewrite_nodes(model, [&](Node& node, const GraphIndex& before, Writer& writer) {
    if (target.quantizes_float_layers) shield_float_layer(node, folded, before, writer);
    if (target.stores_integer_bias) write_integer_bias(node, before, writer);
    if (target.quantizes_float_layers) shield_wide_product(node, before, writer);
  });
  rewrite_nodes(model, [&](Node& node, const GraphIndex& before, Writer& writer) {
    write_pair(node, before, writer, target);
  });
  if (target.quantizes_float_layers) guard_against_optimizer(model);
  if (shares_copies) keep_single_copies(model, settled);
}

bool is_quantized_operator(const Node& node) {
  return std::ranges::any_of(
      std::initializer_list<const char*>{"*uantizeLinear", "QLinear*", "*Integer*", "QGemm",
                                         "QAttention", "DynamicQuantize*", "MatMulNBits",
                                         "GatherBlockQuantized", kNvfp4QuantizeOp},
      [&](const char* pattern) { return matches_glob(pattern, node.op); });
}

std::string find_quantized_operator(const Model& model) {
  std::string found;
  for_each_node(model.graph, [&](const Node& node) {
    if (found.empty() && is_quantized_operator(node)) found = node.op;
  });
  return found;
}

}  // namespace wring
