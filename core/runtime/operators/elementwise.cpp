// Operators that work on each element alone: arithmetic, activations, comparisons, logic and casts.
#include <limits>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/runtime/operators/quantization.h"
#include "core/runtime/registry.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using Builder = std::function<Kernel(NodeReader&)>;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Kernel unary_kernel(MapOp op, MapScalars scalars = {}) {
  return [=](Tensors& inputs) { return single(map(op, std::move(inputs[0]), scalars)); };
}

// Combines any number of inputs, from the left.
Tensor fold(MapOp op, Tensors& inputs) {
  Tensor result = std::move(inputs[0]);
  for (size_t i = 1; i < inputs.size(); ++i)
    result = map(op, std::move(result), std::move(inputs[i]));
  return result;
}

Kernel folding_kernel(MapOp op) {
  return [=](Tensors& inputs) { return single(fold(op, inputs)); };
}

Builder unary(MapOp op) {
  return [=](NodeReader& /*node*/) { return unary_kernel(op); };
}

Builder with_alpha(MapOp op, float fallback) {
  return [=](NodeReader& node) { return unary_kernel(op, {node.get<float>("alpha", fallback)}); };
}

Builder folding(MapOp op) {
  return [=](NodeReader& /*node*/) { return folding_kernel(op); };
}

Builder swapped(MapOp op) {
  return [=](NodeReader& /*node*/) -> Kernel {
    return [=](Tensors& inputs) {
      return single(map(op, std::move(inputs[1]), std::move(inputs[0])));
    };
  };
}

Kernel build_mean(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    return single(fold(MapOp::kAdd, inputs) * (1.0 / static_cast<double>(inputs.size())));
  };
}

Kernel build_mod(NodeReader& node) {
  return folding_kernel(node.flag("fmod", false) ? MapOp::kFmod : MapOp::kMod);
}

Kernel build_bit_shift(NodeReader& node) {
  node.require<std::string>("direction");
  const bool left = node.choice("direction", {"LEFT", "RIGHT"}) == "LEFT";
  return folding_kernel(left ? MapOp::kShiftLeft : MapOp::kShiftRight);
}

// Exported normalizations and activations square and cube this way, and pow() is slow.
Kernel build_pow(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    Tensor& x = inputs[0];
    if (inputs[1].size() == 1 && inputs[1].rank() <= x.rank() && !is_tracked(inputs[1])) {
      const auto exponent = inputs[1].item<double>();
      if (exponent == 2) return single(map(MapOp::kSquare, std::move(x)));
      if (exponent == 3) return single(map(MapOp::kSquare, x) * x);
    }
    return single(fold(MapOp::kPow, inputs));
  };
}

Kernel build_clip(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    Tensor x = std::move(inputs[0]);
    const Tensor lowest = optional_input(inputs, 1);
    const Tensor highest = optional_input(inputs, 2);
    if (is_floating(x.dtype()) && !is_tracked(lowest) && !is_tracked(highest)) {
      return single(map(MapOp::kClamp, std::move(x),
                        {lowest.defined() ? lowest.item<double>() : -kInfinity,
                         highest.defined() ? highest.item<double>() : kInfinity}));
    }
    // A double would round 64-bit bounds, and lose the gradient of tracked ones.
    if (lowest.defined()) x = map(MapOp::kMax, std::move(x), reshape(lowest, {}));
    if (highest.defined()) x = map(MapOp::kMin, std::move(x), reshape(highest, {}));
    return single(std::move(x));
  };
}

Kernel build_hard_sigmoid(NodeReader& node) {
  return unary_kernel(MapOp::kHardSigmoid,
                      {node.get<float>("alpha", 0.2F), node.get<float>("beta", 0.5F)});
}

Kernel build_gelu(NodeReader& node) {
  const bool exact = node.choice("approximate", {"none", "tanh"}) == "none";
  return unary_kernel(exact ? MapOp::kGelu : MapOp::kGeluTanh);
}

Kernel build_selu(NodeReader& node) {
  const double alpha = node.get<float>("alpha", 1.67326324F);
  const double gamma = node.get<float>("gamma", 1.05070099F);
  return [=](Tensors& inputs) {
    return single(map(MapOp::kElu, std::move(inputs[0]), {alpha}) * gamma);
  };
}

Kernel build_softsign(NodeReader& /*node*/) {
  return [](Tensors& inputs) { return single(inputs[0] / (map(MapOp::kAbs, inputs[0]) + 1.0)); };
}

// `value` where `x` exceeds `threshold`, and zero elsewhere.
Tensor where_above(const Tensor& x, double threshold, Tensor value) {
  Tensor is_above = map(MapOp::kLess, full({}, threshold, x.dtype()), x);
  return map(MapOp::kSelect, std::move(is_above), std::move(value), full({}, 0, x.dtype()));
}

Kernel build_thresholded_relu(NodeReader& node) {
  const double alpha = node.get<float>("alpha", 1);
  return [=](Tensors& inputs) { return single(where_above(inputs[0], alpha, inputs[0])); };
}

Kernel build_shrink(NodeReader& node) {
  const double bias = node.get<float>("bias", 0);
  const double threshold = node.get<float>("lambd", 0.5F);
  if (threshold < 0) node.refuse("lambd", "must not be negative");
  return [=](Tensors& inputs) {
    const Tensor x = is_floating(inputs[0].dtype()) ? inputs[0] : cast(inputs[0], DType::kFloat64);
    Tensor shrunk = where_above(map(MapOp::kAbs, x), threshold, x - map(MapOp::kSign, x) * bias);
    return single(cast(std::move(shrunk), inputs[0].dtype()));
  };
}

Kernel build_is_inf(NodeReader& node) {
  const bool negative = node.flag("detect_negative", true);
  const bool positive = node.flag("detect_positive", true);
  if (negative && positive) return unary_kernel(MapOp::kIsInf);
  const MapScalars bounds = {negative ? -kInfinity : 0, positive ? kInfinity : 0};
  return [=](Tensors& inputs) {
    return single(map(MapOp::kIsInf, map(MapOp::kClamp, std::move(inputs[0]), bounds)));
  };
}

Kernel build_where(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    return single(
        map(MapOp::kSelect, std::move(inputs[0]), std::move(inputs[1]), std::move(inputs[2])));
  };
}

bool read_saturation(NodeReader& node) {
  node.choice("round_mode", {"up", "down", "nearest"});  // concerns only a type that is refused
  return node.flag("saturate", true);
}

Kernel build_cast(NodeReader& node) {
  const bool saturates = read_saturation(node);
  const DType dtype = dtype_from_onnx(node.require<int64_t>("to"));
  return [=](Tensors& inputs) { return single(narrowed(std::move(inputs[0]), dtype, saturates)); };
}

Kernel build_cast_like(NodeReader& node) {
  return [saturates = read_saturation(node)](Tensors& inputs) {
    return single(narrowed(std::move(inputs[0]), inputs[1].dtype(), saturates));
  };
}

Kernel build_bit_cast(NodeReader& node) {
  const DType dtype = dtype_from_onnx(node.require<int64_t>("to"));
  return [=](Tensors& inputs) {
    const Tensor& x = inputs[0];
    if (size_of(x.dtype()) != size_of(dtype) || is_four_bits(x.dtype()) != is_four_bits(dtype)) {
      throw InputError("{} and {} differ in width", name_of(x.dtype()), name_of(dtype));
    }
    const auto as = [](const Tensor& own, DType type) {
      return Tensor(own.storage(), type, own.shape(), own.strides(), own.offset());
    };
    if (!is_four_bits(dtype)) return single(as(x, dtype));
    const Tensor bits = x.dtype() == DType::kFloat4 ? as(x, DType::kUInt4) : cast(x, DType::kUInt4);
    return single(dtype == DType::kFloat4 ? as(bits, dtype) : cast(bits, dtype));
  };
}

}  // namespace

OperatorTable elementwise_operators() {
  return {
      {"Abs", unary(MapOp::kAbs)},
      {"Acos", unary(MapOp::kAcos)},
      {"Acosh", unary(MapOp::kAcosh)},
      {"Add", folding(MapOp::kAdd)},
      {"And", folding(MapOp::kAnd)},
      {"Asin", unary(MapOp::kAsin)},
      {"Asinh", unary(MapOp::kAsinh)},
      {"Atan", unary(MapOp::kAtan)},
      {"Atanh", unary(MapOp::kAtanh)},
      {"BitCast", build_bit_cast},
      {"BitShift", build_bit_shift},
      {"BitwiseAnd", folding(MapOp::kBitAnd)},
      {"BitwiseNot", unary(MapOp::kBitNot)},
      {"BitwiseOr", folding(MapOp::kBitOr)},
      {"BitwiseXor", folding(MapOp::kBitXor)},
      {"Cast", build_cast},
      {"CastLike", build_cast_like},
      {"Ceil", unary(MapOp::kCeil)},
      {"Clip", build_clip},
      {"Cos", unary(MapOp::kCos)},
      {"Cosh", unary(MapOp::kCosh)},
      {"Div", folding(MapOp::kDiv)},
      {"Elu", with_alpha(MapOp::kElu, 1)},
      {"Equal", folding(MapOp::kEqual)},
      {"Erf", unary(MapOp::kErf)},
      {"Exp", unary(MapOp::kExp)},
      {"Floor", unary(MapOp::kFloor)},
      {"Gelu", build_gelu},
      {"Greater", swapped(MapOp::kLess)},
      {"GreaterOrEqual", swapped(MapOp::kLessEqual)},
      {"HardSigmoid", build_hard_sigmoid},
      {"HardSwish", unary(MapOp::kHardSwish)},
      {"IsInf", build_is_inf},
      {"IsNaN", unary(MapOp::kIsNan)},
      {"LeakyRelu", with_alpha(MapOp::kLeakyRelu, 0.01F)},
      {"Less", folding(MapOp::kLess)},
      {"LessOrEqual", folding(MapOp::kLessEqual)},
      {"Log", unary(MapOp::kLog)},
      {"Max", folding(MapOp::kMax)},
      {"Mean", build_mean},
      {"Min", folding(MapOp::kMin)},
      {"Mod", build_mod},
      {"Mul", folding(MapOp::kMul)},
      {"Neg", unary(MapOp::kNeg)},
      {"Not", unary(MapOp::kNot)},
      {"Or", folding(MapOp::kOr)},
      {"Pow", build_pow},
      {"PRelu", folding(MapOp::kPRelu)},
      {"Reciprocal", unary(MapOp::kReciprocal)},
      {"Relu", unary(MapOp::kRelu)},
      {"Round", unary(MapOp::kRound)},
      {"Selu", build_selu},
      {"Shrink", build_shrink},
      {"Sigmoid", unary(MapOp::kSigmoid)},
      {"Sign", unary(MapOp::kSign)},
      {"Sin", unary(MapOp::kSin)},
      {"Sinh", unary(MapOp::kSinh)},
      {"Softplus", unary(MapOp::kSoftplus)},
      {"Softsign", build_softsign},
      {"Sqrt", unary(MapOp::kSqrt)},
      {"Sub", folding(MapOp::kSub)},
      {"Sum", folding(MapOp::kAdd)},
      {"Swish", with_alpha(MapOp::kSwish, 1)},
      {"Tan", unary(MapOp::kTan)},
      {"Tanh", unary(MapOp::kTanh)},
      {"ThresholdedRelu", build_thresholded_relu},
      {"Where", build_where},
      {"Xor", folding(MapOp::kXor)},
  };
}

}  // namespace wring
