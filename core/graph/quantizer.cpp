#include "core/graph/quantizer.h"

#include <bit>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/graph/index.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

Grids grids_over(const Tensor& x, const Quantizer& quantizer) {
  return {spread_over(x, quantizer.scale, quantizer.axis, quantizer.block),
          spread_over(x, quantizer.zero_point, quantizer.axis, quantizer.block)};
}

}  // namespace

NumberFormat format_of(const Quantizer& quantizer) {
  const IntegerRange codes = quantizer.codes;
  const auto bits = std::bit_width(static_cast<uint64_t>(codes.highest - codes.lowest));
  NumberFormat format =
      quantizer.format.empty()
          ? integer_format(codes.lowest < 0 ? DType::kInt8 : DType::kUInt8, static_cast<int>(bits),
                           codes.lowest < 0 ? Symmetry::kSigned : Symmetry::kAsymmetric)
          : find_number_format(quantizer.format);
  format.codes = codes;
  format.block = quantizer.block;
  format.inner_axis = quantizer.axis;
  return format;
}

Tensor spread_over(const Tensor& x, const Tensor& parameter, int64_t axis, int64_t block) {
  Tensor values = cast(parameter, DType::kFloat32);
  if (values.rank() == 0) return values;
  if (values.size() == 1) return reshape(values, {});
  if (block == 0 && values.shape() == Shape{x.dim(axis)}) return along_axis(values, axis, x.rank());
  if (block > 0) {
    Shape blocks = x.shape();
    blocks[normalize_axis(axis, x.rank())] = divide_up(x.dim(axis), block);
    if (values.shape() == blocks) {
      return take(values, iota(x.dim(axis)) / Tensor::scalar(block), axis);
    }
  }
  throw InputError("a scale or zero point of shape {} does not fit axis {} of the input",
                   to_string(values.shape()), axis);
}

Tensor quantized_codes(const Tensor& x, const Quantizer& quantizer) {
  return format_of(quantizer).encode(x, grids_over(x, quantizer));
}

Tensor quantized_values(const Tensor& x, const Quantizer& quantizer) {
  return format_of(quantizer).round(x, grids_over(x, quantizer));
}

bool is_quantizer(const Node& node) {
  return node.op == kQuantizerOp && node.domain == kWringDomain;
}

Ranging ranging_of(const Node& quantizer) {
  return static_cast<Ranging>(quantizer.integer("ranging", 0));
}

void add_quantizer(Graph& graph, NameMaker& names, const std::string& input,
                   const std::string& output, const Quantizer& quantizer) {
  const auto add_constant = [&](const char* suffix, const Tensor& value) {
    std::string name = names.make(input + suffix);
    value.freeze();
    graph.constants[name] = value;
    return name;
  };
  graph.nodes.push_back({
      .name = names.make(input + "_quantizer"),
      .op = kQuantizerOp,
      .inputs = {input, add_constant("_scale", quantizer.scale),
                 add_constant("_zero_point", quantizer.zero_point)},
      .outputs = {output},
      .attributes = {{"lowest", quantizer.codes.lowest},
                     {"highest", quantizer.codes.highest},
                     {"axis", quantizer.axis},
                     {"ranging", static_cast<int64_t>(quantizer.ranging)},
                     {"block_size", quantizer.block},
                     {"weight_only", int64_t{quantizer.is_weight_only}}},
      .domain = kWringDomain,
  });
  if (!quantizer.format.empty()) graph.nodes.back().attributes["format"] = quantizer.format;
}

std::optional<Quantizer> find_quantizer(const GraphIndex& index, const std::string& tensor) {
  const Node* node = index.producer(tensor);
  if (node == nullptr || !is_quantizer(*node)) return std::nullopt;
  const Tensor* scale = index.constant(node->input(1));
  const Tensor* zero_point = index.constant(node->input(2));
  if (scale == nullptr || zero_point == nullptr) {
    throw InputError("quantizer '{}' needs a constant scale and zero point", node->name);
  }
  return Quantizer{.scale = *scale,
                   .zero_point = *zero_point,
                   .codes = {node->integer("lowest", 0), node->integer("highest", 0)},
                   .axis = node->integer("axis", 0),
                   .ranging = ranging_of(*node),
                   .block = node->integer("block_size", 0),
                   .is_weight_only = node->integer("weight_only", 0) != 0,
                   .format = node->text("format", "")};
}

}  // namespace wring
