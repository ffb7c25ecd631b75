// KernelDevice's products, convolutions and pooling.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/tensor/counters.h"
#include "core/tensor/cuda/kernel_device.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/operands.h"
#include "core/tensor/storage.h"

namespace wring::cuda {
namespace {

using enum Convolution::Result;

// The first element of each matrix of `x`, broadcast to the batch axes of `output`.
Tensor matrix_starts(const Tensor& x, const Tensor& output) {
  Shape shape = output.shape();
  std::fill(shape.end() - 2, shape.end(), 1);
  return broadcast_to(slice(slice(x, -1, 0, 1), -2, 0, 1), shape);
}

// A channels-last tensor as a matrix with a column for each channel.
Tensor by_channel(const Tensor& x) {
  return {x.storage(), x.dtype(), {x.size() / x.dim(1), x.dim(1)}, {x.dim(1), 1}, x.offset()};
}

Tensor channels_last_weight(const Tensor& weight) {
  std::vector<int64_t> order = all_axes(weight);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  // Storage that held a view of itself would never be freed.
  if (permute(weight, order).is_row_major()) return weight;
  const std::string key =
      fmt::format("channels-last of {} {} {}", weight.offset(), weight.shape(), weight.strides());
  return *std::static_pointer_cast<Tensor>(weight.storage()->derived(key, [&] {
    ++layer_counters.packed_weights;
    return std::make_shared<Tensor>(channels_last(weight));
  }));
}

// In the type of the images that it meets.
Tensor kernel_for(const Tensor& image, const Tensor& weight) {
  const bool is_narrow = image.dtype() == DType::kBFloat16;
  return channels_last_weight(is_narrow ? rounded_once(weight, Precision::kBFloat16) : weight);
}

// Padding that cuDNN does not take, for each axis of the input, and what is left for it.
struct SplitPadding {
  SplitPadding(const Window& window, const Tensor& weight) {
    for (size_t axis = 0; axis < window.strides.size(); ++axis) {
      const int64_t reach = (weight.shape()[axis + 2] - 1) * window.dilations[axis];
      even.push_back(std::min({window.pads_before[axis], window.pads_after[axis], reach}));
      before.push_back(window.pads_before[axis] - even.back());
      after.push_back(window.pads_after[axis] - even.back());
      is_needed = is_needed || before.back() > 0 || after.back() > 0;
    }
  }

  Tensor apply(const Tensor& x) const {
    return is_needed ? channels_last(pad(x, before, after, full({}, 0, x.dtype()))) : x;
  }

  Shape even;
  Shape before = {0, 0};
  Shape after = {0, 0};
  bool is_needed = false;
};

Convolution describe(Convolution::Result computed, const Tensor& x, const Tensor& weight,
                     const Tensor& y, const Window& window, const Shape& pads) {
  Convolution result{computed, x, weight, y, window.strides, window.dilations, pads};
  if (x.rank() == 3) {
    for (Tensor* tensor : {&result.x, &result.weight, &result.y}) *tensor = unsqueeze(*tensor, 2);
    result.strides.insert(result.strides.begin(), 1);
    result.dilations.insert(result.dilations.begin(), 1);
    result.pads.insert(result.pads.begin(), 0);
  }
  return result;
}

PoolGeometry describe(const Pooling& pooling, const Tensor& image, const Tensor& pooled) {
  const Window& window = pooling.window;
  std::array<PoolAxis, 3> axes;
  for (size_t axis = 0; axis < pooling.kernel.size(); ++axis) {
    axes[axis + axes.size() - pooling.kernel.size()] = {
        image.shape()[axis + 2], pooled.shape()[axis + 2], pooling.kernel[axis],
        window.strides[axis],    window.dilations[axis],   window.pads_before[axis],
        window.pads_after[axis]};
  }
  return {image.dim(1),
          pooling.op != PoolOp::kMax,
          pooling.op == PoolOp::kAverageWithPadding,
          axes[0],
          axes[1],
          axes[2]};
}

bool is_pointwise(const Tensor& weight, const Window& window, int64_t groups) {
  return groups == 1 && weight.size() == weight.dim(0) * weight.dim(1) &&
         std::ranges::max(window.strides) == 1;
}

}  // namespace

void KernelDevice::with_epilogue(const Epilogue& epilogue, int64_t channel_axis,
                                 const Tensor& output,
                                 const std::function<void(const Tensor&)>& compute) {
  const Tensor product =
      epilogue.residual.defined() ? empty_like(output, output.shape(), output.dtype()) : output;
  compute(product);
  Tensors views = {output, product};
  if (epilogue.bias.defined()) {
    views.push_back(
        broadcast_to(along_axis(epilogue.bias, channel_axis, output.rank()), output.shape()));
  }
  if (epilogue.residual.defined()) views.push_back(epilogue.residual);
  const bool has_addends = views.size() > 2;
  if (!has_addends && !epilogue.activation) return;
  const Activation activation = epilogue.activation.value_or(Activation{MapOp::kCopy});
  launch_map(activation.op, std::move(views), DType::kFloat32, activation.scalars, has_addends);
}

void KernelDevice::multiply_matrices(const Tensor& a, const Tensor& b, const Tensor& output) {
  const auto matrices = [&](const Tensor& x, const Tensor& starts) {
    const bool is_spaced = x.rank() == 2 && x.dim(0) > 1 && x.dim(1) > 1;
    const bool transposed = is_spaced ? x.strides()[1] != 1 : !x.is_row_major();
    return Matrices{kernel_address(starts), transposed,
                    is_spaced ? x.strides()[transposed ? 1 : 0] : x.dim(transposed ? -2 : -1),
                    starts.size() > 1 ? starts.strides()[0] : 0};
  };
  for_each_slab({matrix_starts(output, output), matrix_starts(a, output), matrix_starts(b, output)},
                1, [&](const Tensors& starts) {
                  multiply({.a = matrices(a, starts[1]),
                            .b = matrices(b, starts[2]),
                            .output = matrices(output, starts[0]),
                            .batches = starts[0].size(),
                            .rows = output.dim(-2),
                            .columns = output.dim(-1),
                            .depth = a.dim(-1),
                            .operands = a.dtype()});
                });
}

// cuDNN gives its result in the operands' type, though it sums in float32.
void KernelDevice::convolve_wide(Convolution call) {
  const DType operands = (call.result == kY ? call.x : call.y).dtype();
  Tensor& result = call.result == kY ? call.y : call.result == kX ? call.x : call.weight;
  const Tensor wide = result;
  if (operands != wide.dtype()) result = empty_like(wide, wide.shape(), operands);
  convolve(call);
  if (operands != wide.dtype()) assign(wide, result);
}

void KernelDevice::matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue,
                          const Tensor& output) {
  with_epilogue(epilogue, -1, output,
                [&](const Tensor& product) { multiply_matrices(a, b, product); });
}

void KernelDevice::conv(const Tensor& input, const Tensor& weight, const Window& window,
                        int64_t groups, const Epilogue& epilogue, const Tensor& output) {
  const SplitPadding padding(window, weight);
  const Tensor x = padding.apply(input);
  with_epilogue(epilogue, 1, output, [&](const Tensor& product) {
    if (is_pointwise(weight, window, groups)) {
      multiply_matrices(by_channel(x), swap_axes(by_channel(kernel_for(x, weight)), 0, 1),
                        by_channel(product));
    } else {
      convolve_wide(describe(kY, x, kernel_for(x, weight), product, window, padding.even));
    }
  });
}

void KernelDevice::conv_grad_input(const Tensor& gradient, const Tensor& weight,
                                   const Window& window, int64_t groups, const Tensor& output) {
  const SplitPadding padding(window, weight);
  Shape shape = output.shape();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] += padding.before[axis] + padding.after[axis];
  }
  Tensor x = padding.is_needed ? empty_like(output, shape, output.dtype()) : output;
  if (padding.is_needed) x = channels_last(x);
  if (is_pointwise(weight, window, groups)) {
    multiply_matrices(by_channel(gradient), by_channel(kernel_for(gradient, weight)),
                      by_channel(x));
  } else {
    convolve_wide(describe(kX, x, kernel_for(gradient, weight), gradient, window, padding.even));
  }
  if (!padding.is_needed) return;
  for (int64_t axis = 2; axis < x.rank(); ++axis) {
    x = slice(x, axis, padding.before[axis], output.dim(axis));
  }
  assign(output, x);
}

void KernelDevice::conv_grad_weight(const Tensor& input, const Tensor& gradient,
                                    const Window& window, int64_t groups, const Tensor& output) {
  const SplitPadding padding(window, output);
  const Tensor x = padding.apply(input);
  if (is_pointwise(output, window, groups)) {
    return multiply_matrices(swap_axes(by_channel(gradient), 0, 1), by_channel(x),
                             by_channel(output));
  }
  const Tensor weight = channels_last(output);
  convolve_wide(describe(kWeight, x, weight, gradient, window, padding.even));
  if (weight.storage() != output.storage()) assign(output, weight);
}

void KernelDevice::pool(const Tensor& input, const Pooling& pooling, const Tensor& output,
                        const Tensor& indices) {
  launch(
      PoolBody{describe(pooling, input, output), static_cast<const float*>(kernel_address(input)),
               static_cast<float*>(kernel_address(output)),
               indices.defined() ? static_cast<int64_t*>(kernel_address(indices)) : nullptr},
      output.size());
}

void KernelDevice::pool_grad(const Tensor& gradient, const Tensor& indices, const Pooling& pooling,
                             const Tensor& output) {
  launch(PoolGradBody{describe(pooling, output, gradient),
                      static_cast<const float*>(kernel_address(gradient)),
                      static_cast<float*>(kernel_address(output)),
                      indices.defined() ? static_cast<int64_t*>(kernel_address(indices)) : nullptr},
         output.size());
}

}  // namespace wring::cuda
