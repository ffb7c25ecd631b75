#include <algorithm>

#include "core/base/error.h"
#include "core/files/paddle/write/builder.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::paddle::writing {
namespace {

// Paddle's scale is the value of this code, not of 1. Narrower grids are written as 8 bits too,
// with the same step, since its integer back ends assume that many.
constexpr int32_t kBits = 8;
constexpr double kHighestCode = 127;

// What a QuantizeLinear or DequantizeLinear node says.
struct Grid {
  const Tensor* scale;  // null if it is computed
  int64_t axis;         // as given; -1 stands for the last
  int64_t block;

  bool is_per_tensor() const { return scale != nullptr && scale->size() == 1; }
  // Whether Paddle's own operators can say it.
  bool is_native() const {
    return scale != nullptr && scale->dtype() == DType::kFloat32 && block == 0 &&
           (is_per_tensor() || axis == 0 || axis == 1);
  }
};

Grid grid_of(const Node& node, const GraphIndex& index) {
  const Tensor* zero = index.constant(node.input(2));
  const auto is_zero = [](int64_t code) { return code == 0; };
  if (!node.input(2).empty() &&
      (zero == nullptr || !std::ranges::all_of(zero->to_vector<int64_t>(), is_zero))) {
    throw InputError("has a zero point, which Paddle would ignore; quantize the float model anew");
  }
  return {index.constant(node.input(1)), node.integer("axis", 1), node.integer("block_size", 0)};
}

void require_signed_bytes(const Node& quantize, const GraphIndex& index) {
  const Tensor* zero = index.constant(quantize.input(2));
  if (zero == nullptr || zero->dtype() != DType::kInt8) {
    throw InputError(
        "gives codes other than int8, Paddle's only kind; quantize the float model anew");
  }
  if (!grid_of(quantize, index).is_native()) {
    throw InputError("needs a constant float32 scale, for the tensor or along axis 0 or 1");
  }
}

// Codes are floats between Paddle's operators. A pair shares its scale, as Paddle's passes expect.
Value linear(Builder& builder, const std::string& type, const Value& x, const Grid& grid,
             const std::string& owner) {
  const Value threshold =
      builder.parameter(owner, "scale", [&] { return reshape(*grid.scale, {-1}) * kHighestCode; });
  const Value zero = builder.parameter(full({grid.scale->size()}, 0, DType::kInt32));
  return builder.emit({type,
                       {{"X", x}, {"Scale", threshold}, {"ZeroPoint", zero}},
                       {{"quant_axis", grid.is_per_tensor() ? -1 : narrow(grid.axis)},
                        {"bit_length", kBits},
                        {"round_type", 0},
                        {"is_test", true},
                        {"only_observer", false}},
                       "Y"},
                      DType::kFloat32, x.rank);
}

// Those that a DequantizeLinear reads, as int8 if they fit; undefined unless they are constant.
Tensor constant_codes(const Node& dequantize, const GraphIndex& index) {
  if (const Tensor* codes = index.constant(dequantize.input(0))) {
    const bool is_packed = is_four_bits(codes->dtype());
    return is_packed ? cast(*codes, DType::kInt8) : *codes;
  }
  const Node* quantize = index.producer(dequantize.input(0));
  if (quantize == nullptr || quantize->op != "QuantizeLinear") return {};
  const Tensor* values = index.constant(quantize->input(0));
  if (values == nullptr) return {};
  require_signed_bytes(*quantize, index);
  const Grid grid = grid_of(*quantize, index);
  const Tensor scale = grid.is_per_tensor() ? reshape(*grid.scale, {})
                                            : along_axis(*grid.scale, grid.axis, values->rank());
  return cast(map(MapOp::kQuantize, *values, scale, Tensor::scalar(0.0F),
                  {.alpha = -kHighestCode - 1, .beta = kHighestCode}),
              DType::kInt8);
}

// Rounding is monotonic, so a Clip of the codes can as well come before it, which leaves the pair
// side by side.
std::optional<Value> write_pair(Builder& builder, const Grid& grid) {
  const GraphIndex& index = builder.index();
  const Node* quantize = index.producer(builder.node().input(0));
  const Node* clip = quantize != nullptr && quantize->op == "Clip" ? quantize : nullptr;
  if (clip != nullptr) quantize = index.producer(clip->input(0));
  if (quantize == nullptr || quantize->op != "QuantizeLinear" || !grid.is_native()) return {};
  const Grid rounding = grid_of(*quantize, index);
  if (!rounding.is_native()) return {};

  Value x = builder.value(quantize->input(0));
  if (clip != nullptr) {
    const Tensor* low = index.constant(clip->input(1));
    const Tensor* high = index.constant(clip->input(2));
    if (low == nullptr || high == nullptr || !rounding.is_per_tensor()) return {};
    const auto step = rounding.scale->item<float>();
    x = unary(builder, "clip", x,
              {{"min", low->item<float>() * step}, {"max", high->item<float>() * step}});
  }
  const std::string& owner = builder.node().outputs[0];
  const bool is_shared = rounding.scale->to_vector<float>() == grid.scale->to_vector<float>();
  const Value codes =
      linear(builder, "quantize_linear", x, rounding, is_shared ? owner : quantize->outputs[0]);
  return linear(builder, "dequantize_linear", codes, grid, owner);
}

// For blocks, wide codes and the other axes, which dequantize_linear does not have.
Value multiply_by_scales(Builder& builder, const Value& codes, const Grid& grid) {
  const Value scale = builder.input(1);
  const Value x = converted(builder, codes, scale.dtype);
  if (scale.rank == 0 || grid.is_per_tensor()) {
    return binary(builder, "elementwise_mul", x, reshaped(builder, scale, {}));
  }
  const int64_t axis = normalize_axis(grid.axis, known_rank(x));
  if (grid.block == 0) return along(builder, "elementwise_mul", x, scale, axis);
  const std::optional<Shape> shape = builder.shape(builder.node().input(0));
  if (!shape || shape->at(axis) < 0) throw InputError("needs a fixed size along its blocks");
  const Tensor blocks = cast(iota(shape->at(axis)) / Tensor::scalar(grid.block), DType::kInt32);
  return binary(builder, "elementwise_mul", x,
                gathered(builder, scale, builder.parameter(blocks), axis));
}

// Whether a pass turns these codes, which are that input of `reader`, into the right floats.
// TensorRT's wants four axes for scales along the first. oneDNN's drops every dequantize_linear,
// and then restores only the filters of conv2d and the second operands of products.
bool pass_can_fold(WeightForm form, const Tensor& codes, const Grid& grid, const Node& reader,
                   size_t input) {
  if (input != 1) return false;
  if (reader.op == "Conv") return codes.rank() == 4 && (grid.is_per_tensor() || grid.axis == 0);
  if (reader.op == "ConvTranspose") return codes.rank() == 4 && grid.is_per_tensor();
  if (reader.op != "MatMul" && reader.op != "Gemm") return false;
  if (grid.is_per_tensor()) return true;
  return codes.rank() == 2 && grid.axis == 1 &&
         !(form.pass_guesses_axis && codes.dim(0) == codes.dim(1));
}

// What dequantize_linear would give, out of the passes' sight.
Value scaled_codes(Builder& builder, const Value& codes, const Grid& grid,
                   const std::string& owner) {
  const Value scale = builder.parameter(owner, "step", [&] {
    return reshape(*grid.scale, grid.is_per_tensor() ? Shape{} : Shape{-1});
  });
  const Value x = converted(builder, codes, DType::kFloat32);
  return grid.is_per_tensor() ? binary(builder, "elementwise_mul", x, scale)
                              : along(builder, "elementwise_mul", x, scale, grid.axis);
}

// A pass overwrites the codes with floats, so they can serve only one dequantize_linear.
bool has_one_use(const std::string& tensor, const GraphIndex& index) {
  return index.uses(tensor).size() == 1;
}

Values write_quantize(Builder& builder) {
  const Node& node = builder.node();
  require_signed_bytes(node, builder.index());
  const Value codes = linear(builder, "quantize_linear", builder.input(0),
                             grid_of(node, builder.index()), node.outputs[0]);
  return {converted(builder, codes, DType::kInt8)};
}

Values write_dequantize(Builder& builder) {
  const Node& node = builder.node();
  const Grid grid = grid_of(node, builder.index());
  Tensor stored = constant_codes(node, builder.index());
  if (!stored.defined()) {
    const std::optional<Value> paired = write_pair(builder, grid);
    return {paired ? *paired : multiply_by_scales(builder, builder.input(0), grid)};
  }
  const Value codes = builder.parameter(node.input(0), "int", [&] { return stored; });
  if (codes.dtype != DType::kInt8 || !grid.is_native()) {
    return {multiply_by_scales(builder, codes, grid)};
  }
  const auto is_served = [&](const GraphIndex::Use& use) {
    const GraphIndex& index = builder.index();
    return index.scope(use.node->outputs[0]) == index.scope(node.outputs[0]) &&
           pass_can_fold(builder.weight_form(), stored, grid, *use.node, use.input);
  };
  if (builder.weight_form().is_folded_by_pass &&
      !(has_one_use(node.input(0), builder.index()) &&
        std::ranges::all_of(builder.index().uses(node.outputs[0]), is_served))) {
    return {scaled_codes(builder, codes, grid, node.outputs[0])};
  }
  return {linear(builder, "dequantize_linear", codes, grid, node.outputs[0])};
}

}  // namespace

std::optional<Value> arranged_weights(Builder& builder, size_t input,
                                      const Arrangement& arrangement) {
  const std::string& name = builder.node().input(input);
  if (const Tensor* weights = builder.constant(input)) {
    return builder.parameter(name, arrangement.name, [&] { return arrangement.apply(*weights); });
  }
  const Node* dequantize = builder.index().producer(name);
  if (dequantize == nullptr || dequantize->op != "DequantizeLinear") return {};
  const Tensor stored = constant_codes(*dequantize, builder.index());
  Grid grid = grid_of(*dequantize, builder.index());
  if (!stored.defined() || stored.dtype() != DType::kInt8 || !grid.is_native()) return {};
  if (!grid.is_per_tensor()) grid.axis = arrangement.axes.at(grid.axis);
  Tensor arranged = arrangement.apply(stored);
  const Value codes =
      builder.parameter(dequantize->input(0), arrangement.name, [&] { return arranged; });
  if (builder.weight_form().is_folded_by_pass &&
      !(has_one_use(dequantize->input(0), builder.index()) && has_one_use(name, builder.index()) &&
        pass_can_fold(builder.weight_form(), arranged, grid, builder.node(), input))) {
    return scaled_codes(builder, codes, grid, name);
  }
  return linear(builder, "dequantize_linear", codes, grid, name);
}

Definitions quantization_definitions() {
  return {{"QuantizeLinear", write_quantize, {"axis", "block_size", "saturate"}},
          {"DequantizeLinear", write_dequantize, {"axis", "block_size"}}};
}

}  // namespace wring::paddle::writing
