// Exact convolutions and matrix products of 8-bit integers.
#include "core/base/error.h"
#include "core/runtime/operators/window.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int64_t kLargestOperand = 255;

// A scale or zero point as float32. A vector lies along `axis` of `x`.
Tensor parameter_for(const Tensor& x, const Tensor& parameter, int64_t axis) {
  const Tensor values = cast(parameter, DType::kFloat32);
  if (values.size() == 1) return reshape(values, {});
  return values.rank() == 1 ? along_axis(values, axis, x.rank()) : values;
}

Tensor centred(const Tensor& x, const Tensor& zero_point, int64_t axis) {
  if (x.dtype() != DType::kInt8 && x.dtype() != DType::kUInt8) {
    throw InputError("the operands must be int8 or uint8, not {}", name_of(x.dtype()));
  }
  if (!zero_point.defined()) return cast(x, DType::kFloat32);
  return cast(x, DType::kFloat32) - broadcast_to(parameter_for(x, zero_point, axis), x.shape());
}

// `product(x)` as int32, where each result sums `depth` terms. float32 adds whole numbers exactly
// up to 2^24, so `x` goes through in digits that are small enough to keep every sum below that.
Tensor exact_product(Tensor x, int64_t depth, const std::function<Tensor(const Tensor&)>& product) {
  constexpr int64_t kDeepest = (int64_t{1} << 24) / kLargestOperand;
  if (depth > kDeepest) {
    throw InputError("a sum of {} products is longer than the {} supported", depth, kDeepest);
  }
  int64_t radix = kLargestOperand + 1;
  while ((radix - 1) * depth > kDeepest) radix /= 2;
  if (radix > kLargestOperand) return cast(product(x), DType::kInt32);

  const Tensor base = Tensor::scalar(static_cast<float>(radix));
  Tensor sum = Tensor::scalar<int64_t>(0);
  for (int64_t place = 1; place <= kLargestOperand; place *= radix) {
    const Tensor digit = map(MapOp::kFmod, x, base);
    x = (std::move(x) - digit) / base;
    sum = cast(product(digit), DType::kInt64) * Tensor::scalar(place) + std::move(sum);
  }
  return cast(std::move(sum), DType::kInt32);
}

Tensor integer_matmul(const Tensor& a, const Tensor& a_zero, const Tensor& b,
                      const Tensor& b_zero) {
  const Tensor right = centred(b, b_zero, -1);
  right.freeze();
  return exact_product(centred(a, a_zero, -2), a.dim(-1),
                       [&](const Tensor& left) { return matmul(left, right); });
}

class IntegerConv {
 public:
  explicit IntegerConv(NodeReader& node) : attributes_(node), groups_(read_count(node, "group")) {}

  Tensor operator()(const Tensor& x, const Tensor& x_zero, const Tensor& weight,
                    const Tensor& weight_zero) const {
    const Shape kernel = attributes_.kernel_of(weight);
    const Window window = attributes_.window_over(x.shape(), kernel);
    // Not frozen, which would allow an algorithm that rounds.
    const Tensor filters = centred(weight, weight_zero, 0);
    return exact_product(
        channels_last(centred(x, x_zero, 1)), weight.dim(1) * element_count(kernel),
        [&](const Tensor& image) { return conv(image, filters, window, groups_); });
  }

 private:
  WindowAttributes attributes_;
  int64_t groups_;
};

// The inputs of both QLinear operators: each operand, its scale and its zero point.
enum QLinearInput : uint8_t { kA, kAScale, kAZero, kB, kBScale, kBZero, kYScale, kYZero, kSumBias };

Tensor requantize(const Tensor& sums, const Tensors& inputs, int64_t a_axis, int64_t b_axis) {
  const DType dtype = inputs[kYZero].dtype();
  if (dtype != DType::kInt8 && dtype != DType::kUInt8) {
    throw InputError("the result must be int8 or uint8, not {}", name_of(dtype));
  }
  const Tensor factor = parameter_for(sums, inputs[kAScale], a_axis) *
                        parameter_for(sums, inputs[kBScale], b_axis) /
                        parameter_for(sums, inputs[kYScale], a_axis);
  return cast(map(MapOp::kQuantize, cast(sums, DType::kFloat32) * factor, Tensor::scalar(1.0F),
                  parameter_for(sums, inputs[kYZero], a_axis), bounds_of(range_of(dtype))),
              dtype);
}

Kernel build_matmul_integer(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    return single(
        integer_matmul(inputs[0], optional_input(inputs, 2), inputs[1], optional_input(inputs, 3)));
  };
}

Kernel build_qlinear_matmul(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    const Tensor sums = integer_matmul(inputs[kA], inputs[kAZero], inputs[kB], inputs[kBZero]);
    return single(requantize(sums, inputs, -2, -1));
  };
}

Kernel build_conv_integer(NodeReader& node) {
  return [convolve = IntegerConv(node)](Tensors& inputs) {
    return single(
        convolve(inputs[0], optional_input(inputs, 2), inputs[1], optional_input(inputs, 3)));
  };
}

Kernel build_qlinear_conv(NodeReader& node) {
  return [convolve = IntegerConv(node)](Tensors& inputs) {
    Tensor sums = convolve(inputs[kA], inputs[kAZero], inputs[kB], inputs[kBZero]);
    if (const Tensor bias = optional_input(inputs, kSumBias); bias.defined()) {
      const Tensor per_channel = along_axis(reshape(bias, {sums.dim(1)}), 1, sums.rank());
      sums = std::move(sums) + per_channel;
    }
    return single(requantize(sums, inputs, 1, 1));
  };
}

}  // namespace

OperatorTable integer_product_operators() {
  return {
      {"ConvInteger", build_conv_integer},
      {"MatMulInteger", build_matmul_integer},
      {"QLinearConv", build_qlinear_conv},
      {"QLinearMatMul", build_qlinear_matmul},
  };
}

}  // namespace wring
