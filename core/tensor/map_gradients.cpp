// The gradients of element-wise functions. Each rule captures only what its tracked inputs need,
// and works in place on the gradient where it can.
#include <limits>
#include <numbers>

#include "core/base/error.h"
#include "core/tensor/gradients.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using enum MapOp;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensor affine(Tensor x, double factor, double offset) {
  return map(kAffine, std::move(x), {factor, offset});
}

Tensor zero_for(const Tensor& x) { return full({}, 0, x.dtype(), x.device()); }

// A root's slope at zero counts as zero, so that the norm of a zero vector does not give NaN.
Tensor at_zero(const Tensor& x, const Tensor& value, Tensor elsewhere) {
  return map(kSelect, map(kEqual, x, zero_for(x)), value, std::move(elsewhere));
}

// One of the k*Grad functions of two inputs.
Tensor times_slope(MapOp op, const Tensor& saved, Tensor gradient, const MapScalars& scalars = {}) {
  Tensors inputs = {saved};
  inputs.push_back(std::move(gradient));
  return map_list(op, std::move(inputs), scalars);
}

// For the functions that are too rare to deserve a k*Grad.
Tensor slope(const Activation& activation, const Tensor& x) {
  const auto square = [&](double factor, double offset) {
    return affine(map(kSquare, x), factor, offset);
  };
  const auto inverse_root = [](Tensor y) { return map(kReciprocal, map(kSqrt, std::move(y))); };
  switch (activation.op) {
      // clang-format off
    case kAbs: return map(kSign, x);
    case kSquare: return x * 2;
    case kLog: return map(kReciprocal, x);
    case kErf: return map(kExp, square(-1, 0)) * (2 * std::numbers::inv_sqrtpi);
    case kSin: return map(kCos, x);
    case kCos: return map(kSin, x) * -1;
    case kAsin: return inverse_root(square(-1, 1));
    case kAcos: return inverse_root(square(-1, 1)) * -1;
    case kAtan: return map(kReciprocal, square(1, 1));
    case kSinh: return map(kCosh, x);
    case kCosh: return map(kSinh, x);
    case kAsinh: return inverse_root(square(1, 1));
    case kAcosh: return inverse_root(square(1, -1));
    case kAtanh: return map(kReciprocal, square(-1, 1));
    case kSoftplus: return map(kSigmoid, x);
    case kElu:
      return map(kSelect, map(kLess, zero_for(x), x), zero_for(x) + 1,
                 map(kExp, x) * activation.scalars.alpha);
    // These are given their output.
    case kExp: return x;
    case kSqrt: return at_zero(x, zero_for(x), map(kReciprocal, x * 2));
    case kReciprocal: return square(-1, 0);
    case kTan: return square(1, 1);
    default: throw Error("element-wise function {} has no gradient", static_cast<int>(activation.op));
      // clang-format on
  }
}

// Which inputs are tracked.
struct Wanted {
  bool x, y, z;
};

Tensor saved_if(bool is_needed, const Tensor& x) { return is_needed ? x : Tensor(); }

// Also for kMultiplyAdd.
GradientRule product_rule(const Tensor& x, const Tensor& y, Wanted wanted) {
  return [x = saved_if(wanted.y, x), y = saved_if(wanted.x, y), y_shape = y.shape(),
          wanted](Tensor gradient) {
    Tensors gradients(3);
    if (wanted.z) gradients[2] = gradient;
    if (wanted.y) gradients[1] = sum_to(gradient * x, y_shape);
    if (wanted.x) gradients[0] = std::move(gradient) * y;
    return gradients;
  };
}

GradientRule quotient_rule(const Tensor& x, const Tensor& y, Wanted wanted) {
  return [x = saved_if(wanted.y, x), y](Tensor gradient) {
    const Tensor for_x = std::move(gradient) / y;
    return Tensors{for_x, x.defined() ? sum_to(for_x * x, y.shape()) / y * -1 : Tensor()};
  };
}

GradientRule power_rule(const Tensor& x, const Tensor& y, Wanted wanted) {
  return [x, y, wanted](const Tensor& gradient) {
    const Tensor zero = zero_for(x);
    Tensors gradients(2);
    if (wanted.x) {
      const Tensor is_linear = cast(map(kEqual, y, zero + 1), x.dtype());
      gradients[0] = at_zero(x, is_linear, map(kPow, x, y + -1) * y) * gradient;
    }
    if (wanted.y) gradients[1] = at_zero(x, zero, map(kPow, x, y) * map(kLog, x)) * gradient;
    return gradients;
  };
}

GradientRule choice_rule(Tensor takes_first, bool wants_first, bool wants_second) {
  return [=, takes_first = std::move(takes_first)](Tensor gradient) {
    const Tensor zero = zero_for(gradient);
    Tensors gradients(2);
    if (wants_second) gradients[1] = map(kSelect, takes_first, zero, gradient);
    if (wants_first) gradients[0] = map(kSelect, takes_first, std::move(gradient), zero);
    return gradients;
  };
}

GradientRule remainder_rule(MapOp op, const Tensor& x, const Tensor& y, Wanted wanted) {
  return [op, x = saved_if(wanted.y, x), y](const Tensor& gradient) {
    return Tensors{gradient, x.defined() ? (map(op, x, y) - x) / y * gradient : Tensor()};
  };
}

GradientRule prelu_rule(const Tensor& x, const Tensor& y, Wanted wanted) {
  return [x, y, wanted](const Tensor& gradient) {
    return Tensors{map(kSelect, map(kLess, zero_for(x), x), gradient, gradient * y),
                   wanted.y ? map(kClamp, x, {-kInfinity, 0}) * gradient : Tensor()};
  };
}

GradientRule dequantize_rule(const Tensors& inputs, Wanted wanted) {
  return [inputs, wanted](const Tensor& gradient) {
    const Tensor for_x = gradient * inputs[1];
    return Tensors{for_x, wanted.y ? (inputs[0] - inputs[2]) * gradient : Tensor(),
                   wanted.z ? for_x * -1 : Tensor()};
  };
}

Tensor fake_quantize_gradient(MapOp op, Tensors inputs, Tensor gradient, const MapScalars& range) {
  inputs.push_back(std::move(gradient));
  return map_list(op, std::move(inputs), range);
}

GradientRule quantize_rule(const Tensors& inputs, const MapScalars& range, Wanted wanted) {
  return [=](Tensor gradient) {
    const Tensor inside =
        fake_quantize_gradient(kFakeQuantizeGrad, inputs, std::move(gradient), range);
    const Tensor for_x = inside / inputs[1];
    return Tensors{for_x, wanted.y ? for_x * inputs[0] / inputs[1] * -1 : Tensor(), inside};
  };
}

GradientRule fake_quantize_rule(const Tensors& inputs, const MapScalars& range, Wanted wanted) {
  return [=](Tensor gradient) {
    const Tensor whole = saved_if(wanted.z, gradient);
    Tensors gradients(3);
    if (wanted.y) {
      gradients[1] = sum_to(fake_quantize_gradient(kFakeQuantizeScaleGrad, inputs, gradient, range),
                            inputs[1].shape());
    }
    if (wanted.x || wanted.z) {
      gradients[0] = fake_quantize_gradient(kFakeQuantizeGrad, inputs, std::move(gradient), range);
    }
    if (wanted.z) gradients[2] = (gradients[0] - whole) * inputs[1];
    return gradients;
  };
}

// For functions of several inputs; null for those that give no floats.
GradientRule rule_for(MapOp op, const Tensors& inputs, const MapScalars& scalars, Wanted wanted) {
  const Tensor& x = inputs[0];
  const Tensor& y = inputs[1];
  switch (op) {
    case kAdd:
      return [](const Tensor& gradient) { return Tensors{gradient, gradient}; };
    case kSub:
      return [wanted, shape = y.shape()](const Tensor& gradient) {
        return Tensors{gradient, wanted.y ? map(kNeg, sum_to(gradient, shape)) : Tensor()};
      };
    case kSelect:
      return [choose = choice_rule(x, wanted.y, wanted.z)](Tensor gradient) {
        Tensors gradients = choose(std::move(gradient));
        gradients.insert(gradients.begin(), Tensor());
        return gradients;
      };
      // clang-format off
    case kMul: case kMultiplyAdd: return product_rule(x, y, wanted);
    case kDiv: return quotient_rule(x, y, wanted);
    case kPow: return power_rule(x, y, wanted);
    case kMin: return choice_rule(map(kLessEqual, x, y), wanted.x, wanted.y);
    case kMax: return choice_rule(map(kLessEqual, y, x), wanted.x, wanted.y);
    case kMod: case kFmod: return remainder_rule(op, x, y, wanted);
    case kPRelu: return prelu_rule(x, y, wanted);
    case kDequantize: return dequantize_rule(inputs, wanted);
    case kQuantize: return quantize_rule(inputs, scalars, wanted);
    case kFakeQuantize: return fake_quantize_rule(inputs, scalars, wanted);
    case kEqual: case kLess: case kLessEqual:
    case kBitAnd: case kBitOr: case kBitXor: case kShiftLeft: case kShiftRight:
      return nullptr;
    default: throw Error("element-wise function {} has no gradient", static_cast<int>(op));
      // clang-format on
  }
}

Tensor record_activation(const Activation& activation, Tensors inputs, Links links) {
  const auto& [op, scalars] = activation;
  const Saved source = saved_by(activation);
  Tensor saved = saved_if(source == Saved::kInput, inputs.front());
  Tensor result = map_list(op, std::move(inputs), scalars);
  if (op == kSign || op == kFloor || op == kCeil || op == kRound) return result;
  if (source == Saved::kOutput) saved = result;
  return record(std::move(result), std::move(links), [activation, saved](Tensor gradient) {
    return Tensors{activation_gradient(activation, saved, std::move(gradient))};
  });
}

}  // namespace

Saved saved_by(const Activation& activation) {
  switch (activation.op) {
      // clang-format off
    case kCopy: case kNeg: case kAffine:
      return Saved::kNothing;
    case kRelu: case kClamp: case kHardSigmoid: case kSigmoid: case kTanh:
    case kExp: case kSqrt: case kReciprocal: case kTan:
      return Saved::kOutput;
    case kLeakyRelu: return activation.scalars.alpha >= 0 ? Saved::kOutput : Saved::kInput;
    default: return Saved::kInput;
      // clang-format on
  }
}

Tensor activation_gradient(const Activation& activation, const Tensor& saved, Tensor gradient) {
  const auto by = [&](MapOp op, const MapScalars& scalars) {
    return times_slope(op, saved, std::move(gradient), scalars);
  };
  const MapScalars& scalars = activation.scalars;
  switch (activation.op) {
      // clang-format off
    case kCopy: return gradient;
    case kNeg: return map(kNeg, std::move(gradient));
    case kAffine: return std::move(gradient) * scalars.alpha;
    case kRelu: return by(kClampGrad, {0, kInfinity});
    case kClamp: return by(kClampGrad, scalars);
    case kHardSigmoid: return by(kClampGrad, {0, 1}) * scalars.alpha;
    case kLeakyRelu: return by(kLeakyReluGrad, scalars);
    case kSigmoid: return by(kSigmoidGrad, scalars);
    case kTanh: return by(kTanhGrad, scalars);
    case kGelu: return by(kGeluGrad, scalars);
    case kGeluTanh: return by(kGeluTanhGrad, scalars);
    case kHardSwish: return by(kHardSwishGrad, scalars);
    case kSwish: return by(kSwishGrad, scalars);
    default: return std::move(gradient) * slope(activation, saved);
      // clang-format on
  }
}

Tensor tracked_map(MapOp op, Tensors inputs, const MapScalars& scalars) {
  Links links = take_links(inputs);
  if (inputs.size() == 1)
    return record_activation({op, scalars}, std::move(inputs), std::move(links));
  const Wanted wanted = {links[0] != nullptr, links[1] != nullptr,
                         links.size() > 2 && links[2] != nullptr};
  // The rule comes first, so that the function cannot overwrite what it saves.
  GradientRule rule = rule_for(op, inputs, scalars, wanted);
  return record(map_list(op, std::move(inputs), scalars), std::move(links), std::move(rule));
}

}  // namespace wring
