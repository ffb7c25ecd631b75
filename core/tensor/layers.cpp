#include "core/tensor/layers.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/tensor/allowance.h"
#include "core/tensor/counters.h"
#include "core/tensor/device.h"
#include "core/tensor/gradients.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/operands.h"
#include "core/tensor/storage.h"
#include "core/tensor/strides.h"

namespace wring {
namespace {

constexpr DType kFloat = DType::kFloat32;
// Keeps a window's arithmetic far from overflow.
constexpr int64_t kLargestWindowSetting = int64_t{1} << 30;

Tensor as_float(const Tensor& x, Device& device) { return to_device(cast(x, kFloat), device); }

// As as_operand(), for an activation, of which no copy is kept even if it is frozen.
Tensor as_passing_operand(const Tensor& x, Precision precision, Device& device) {
  return as_operand(to_device(cast(x, operand_type(precision)), device), precision, device);
}

// A device that takes bfloat16 rounds a convolution's weight itself, as it rearranges it.
Tensor as_kernel(const Tensor& weight, Precision precision, Device& device) {
  return as_operand(weight, device.has_bfloat16() ? Precision::kFloat32 : precision, device);
}

Tensor as_float_vector(const Tensor& x, int64_t length, const char* role, Device& device) {
  if (!x.defined()) return x;
  if (x.shape() != Shape{length}) {
    throw InputError("the {} has shape {}, but needs shape [{}]", role, to_string(x.shape()),
                     length);
  }
  return row_major(as_float(x, device));
}

Tensor count_if_copied(const Tensor& original, Tensor arranged) {
  if (arranged.storage() != original.storage()) ++layer_counters.layout_copies;
  return arranged;
}

Tensor as_image(const Tensor& x, Device& device, Precision precision = Precision::kFloat32) {
  const Tensor converted = as_passing_operand(x, precision, device);
  return count_if_copied(converted, channels_last(converted));
}

// A view in which `from` has become axis `to`, and the others keep their order.
Tensor move_axis(const Tensor& x, int64_t from, int64_t to) {
  std::vector<int64_t> order = all_axes(x);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return permute(x, order);
}

Tensor empty_image(Shape shape, DType dtype, Device& device) {
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  return move_axis(Tensor::empty(shape, dtype, device), std::ssize(shape) - 1, 1);
}

void require_floating(const char* operation, const Tensor& x) {
  if (!is_floating(x.dtype())) {
    throw InputError("{} takes floating-point values, not {}", operation, name_of(x.dtype()));
  }
}

void require_gradient_shape(const Tensor& gradient, const Shape& expected) {
  if (gradient.shape() != expected) {
    throw InputError("expected a gradient of shape {}, got {}", to_string(expected),
                     to_string(gradient.shape()));
  }
}

bool has_tracked_input(const Tensor& a, const Tensor& b, const Epilogue& epilogue) {
  return is_tracked(a) || is_tracked(b) || is_tracked(epilogue.bias) ||
         is_tracked(epilogue.residual);
}

// For products that no device computes: of integers, or with nothing to sum.
Tensor apply_epilogue(Tensor product, const Epilogue& epilogue, int64_t channel_axis) {
  const DType dtype = product.dtype();
  const Shape shape = product.shape();
  if (epilogue.bias.defined()) {
    const Tensor bias = along_axis(cast(epilogue.bias, dtype), channel_axis, product.rank());
    product = std::move(product) + broadcast_to(bias, shape);
  }
  if (epilogue.residual.defined()) {
    product = std::move(product) + broadcast_to(cast(epilogue.residual, dtype), shape);
  }
  if (!epilogue.activation) return product;
  return map(epilogue.activation->op, std::move(product), epilogue.activation->scalars);
}

// Row-major, with `channel_axis` moved innermost. A residual is already in the result, which is the
// residual's own memory if nothing else can see that.
Tensor output_holding(Tensor residual, const Shape& shape, int64_t channel_axis, Device& device) {
  if (residual.defined() && residual.shape() == shape && residual.dtype() == kFloat &&
      &residual.device() == &device && is_reusable(residual) &&
      move_axis(residual, channel_axis, residual.rank() - 1).is_row_major()) {
    return residual;
  }
  Tensor output = channel_axis == std::ssize(shape) - 1 ? Tensor::empty(shape, kFloat, device)
                                                        : empty_image(shape, kFloat, device);
  if (residual.defined()) assign(output, to_device(residual, device));
  return output;
}

// Makes `epilogue` what a device expects, and returns the output.
Tensor prepare_output(Epilogue& epilogue, const Shape& shape, int64_t channel_axis,
                      Device& device) {
  epilogue.bias = as_float_vector(epilogue.bias, shape[channel_axis], "bias", device);
  const bool has_residual = epilogue.residual.defined();
  Tensor output = output_holding(std::move(epilogue.residual), shape, channel_axis, device);
  epilogue.residual = has_residual ? output : Tensor();
  return output;
}

Tensor with_rank(Tensor x, int64_t rank) {
  while (x.rank() < rank) x = unsqueeze(x, 0);
  return x;
}

// Row-major matrices, or transposes of such. A copy keeps the innermost axis, which is the quicker.
Tensor as_matrices(const Tensor& x) {
  if (x.is_row_major()) return x;
  if (x.strides()[x.rank() - 2] != 1) return count_if_copied(x, row_major(x));
  return count_if_copied(x, swap_axes(row_major(swap_axes(x, -1, -2)), -1, -2));
}

// On the host, and modulo 2^64.
Tensor integer_matmul(const Tensor& a, const Tensor& b, const Shape& shape) {
  const auto matrices_of = [&](const Tensor& x) {
    Shape broadcast(shape.begin(), shape.end() - 2);
    broadcast.insert(broadcast.end(), {x.dim(-2), x.dim(-1)});
    return broadcast_to(x, broadcast).to_vector<uint64_t>();
  };
  MemoryAllowance::require_room(element_count(shape), sizeof(uint64_t));
  const std::vector<uint64_t> left = matrices_of(a);
  const std::vector<uint64_t> right = matrices_of(b);
  const int64_t depth = a.dim(-1);
  const int64_t columns = b.dim(-1);
  std::vector<uint64_t> sums(element_count(shape));
  for (int64_t row = 0; row < std::ssize(sums) / columns; ++row) {
    const uint64_t* matrix = &right[row / a.dim(-2) * depth * columns];
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t column = 0; column < columns; ++column) {
        sums[row * columns + column] += left[row * depth + k] * matrix[k * columns + column];
      }
    }
  }
  return to_device(cast(Tensor::of(shape, sums), a.dtype()), common_device({a, b}));
}

Tensor float_matmul(const Tensor& a, const Tensor& b, const Shape& shape, Precision precision,
                    Epilogue epilogue) {
  Device& device = common_device({a, b});
  Tensor output = prepare_output(epilogue, shape, std::ssize(shape) - 1, device);
  Tensor left = as_passing_operand(a, precision, device);
  Tensor right = as_operand(b, precision, device);
  Tensor result = output;
  if (right.size() == right.dim(-2) * right.dim(-1)) {
    left = count_if_copied(left, reshape(left, {-1, left.dim(-1)}));
    right = reshape(right, {right.dim(-2), right.dim(-1)});
    result = reshape(output, {-1, shape.back()});
    if (epilogue.residual.defined()) epilogue.residual = result;
  }
  device.matmul(as_matrices(with_rank(left, result.rank())),
                as_matrices(with_rank(right, result.rank())), epilogue, result);
  return output;
}

// For operands of at least two dimensions.
Tensor multiply_matrices(const Tensor& a, const Tensor& b, DType type, Epilogue epilogue) {
  Shape shape = broadcast_shapes({a.shape().begin(), a.shape().end() - 2},
                                 {b.shape().begin(), b.shape().end() - 2});
  shape.insert(shape.end(), {a.dim(-2), b.dim(-1)});
  if (a.size() == 0 || b.size() == 0) {
    return apply_epilogue(full(shape, 0, type, common_device({a, b})), epilogue, -1);
  }
  if (!is_floating(a.dtype())) return apply_epilogue(integer_matmul(a, b, shape), epilogue, -1);
  return cast(float_matmul(a, b, shape, precision_of_product(a, b), std::move(epilogue)), type);
}

// A part of a row-major matrix, or of the transpose of one, is read where it lies.
Tensor as_spaced_matrix(const Tensor& x) {
  const auto runs_along = [&](int64_t axis) {
    return x.strides()[axis] == 1 && x.strides()[1 - axis] >= x.dim(axis);
  };
  return std::ranges::min(x.shape()) > 1 && (runs_along(0) || runs_along(1)) ? x : as_matrices(x);
}

void multiply_into(const Tensor& output, const Tensor& a, const Tensor& b, Precision precision,
                   const Epilogue& epilogue) {
  if (a.rank() != 2 || b.rank() != 2 || a.dim(1) != b.dim(0) ||
      output.shape() != Shape{a.dim(0), b.dim(1)} || !output.is_row_major()) {
    throw Error("cannot multiply {} by {} into {}", to_string(a.shape()), to_string(b.shape()),
                to_string(output.shape()));
  }
  Device& device = output.device();
  // Whether it lies in a mapped file then chooses no kernel, and leaves no copy behind.
  const auto operand = [&](const Tensor& x) {
    return borrowed(as_spaced_matrix(as_passing_operand(borrowed(x), precision, device)));
  };
  device.matmul(operand(a), operand(b), epilogue, output);
}

void check_window_setting(const char* name, const std::vector<int64_t>& values, int64_t least,
                          const Shape& input) {
  if (values.size() + 2 != input.size()) {
    throw InputError("{} {} must have one entry for each spatial axis of the input {}", name,
                     values, to_string(input));
  }
  if (std::ranges::min(values) < least || std::ranges::max(values) > kLargestWindowSetting) {
    throw InputError("{} {} must be from {} to {}", name, values, least, kLargestWindowSetting);
  }
}

Shape conv_shape(const Shape& input, const Shape& weight, const Window& window, int64_t groups) {
  if (weight.size() != input.size() || input.size() < 2 || groups < 1 || weight[0] % groups != 0 ||
      input[1] % groups != 0 || input[1] / groups != weight[1]) {
    throw InputError("a weight {} in {} groups cannot convolve an input {}", to_string(weight),
                     groups, to_string(input));
  }
  Shape shape = windowed_shape(input, {weight.begin() + 2, weight.end()}, window);
  shape[1] = weight[0];
  return shape;
}

}  // namespace

Shape windowed_shape(const Shape& input, const Shape& kernel, const Window& window, bool round_up) {
  if (input.size() < 3 || input.size() > 5) {
    throw InputError("the input {} must be [N, C, ...] with one to three spatial axes",
                     to_string(input));
  }
  check_window_setting("kernel sizes", kernel, 1, input);
  check_window_setting("strides", window.strides, 1, input);
  check_window_setting("dilations", window.dilations, 1, input);
  check_window_setting("pads", window.pads_before, 0, input);
  check_window_setting("pads", window.pads_after, 0, input);
  Shape shape = input;
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const int64_t stride = window.strides[axis];
    const int64_t padding_start = window.pads_before[axis] + input[axis + 2];
    const int64_t extent = (kernel[axis] - 1) * window.dilations[axis] + 1;
    const int64_t slack =
        padding_start + window.pads_after[axis] - extent + (round_up ? stride - 1 : 0);
    if (slack < 0) {
      throw InputError("a window that spans {} does not fit axis {} of the padded input {}", extent,
                       axis + 2, to_string(input));
    }
    const bool starts_in_padding = round_up && slack / stride * stride >= padding_start;
    shape[axis + 2] = slack / stride + (starts_in_padding ? 0 : 1);
  }
  return shape;
}

Tensor matmul(const Tensor& a, const Tensor& b, Epilogue epilogue) {
  const DType type = product_type("matmul", a, b);
  if (a.rank() == 0 || b.rank() == 0 || a.dim(-1) != b.dim(b.rank() == 1 ? 0 : -2)) {
    throw InputError("cannot multiply matrices of shapes {} and {}", to_string(a.shape()),
                     to_string(b.shape()));
  }
  if (b.rank() == 1) {
    return apply_epilogue(squeeze(matmul(a, unsqueeze(b, 1)), -1), epilogue, -1);
  }
  if (a.rank() == 1) {
    return apply_epilogue(squeeze(matmul(unsqueeze(a, 0), b), -2), epilogue, -1);
  }
  if (has_tracked_input(a, b, epilogue)) return tracked_matmul(a, b, std::move(epilogue));
  return multiply_matrices(a, b, type, std::move(epilogue));
}

Tensor multiply(const Tensor& a, const Tensor& b, Precision precision) {
  Device& device = common_device({a, b});
  if (a.size() == 0 || b.size() == 0) return full({a.dim(0), b.dim(1)}, 0, kFloat, device);
  Tensor product = Tensor::empty({a.dim(0), b.dim(1)}, kFloat, device);
  multiply_into(product, a, b, precision, {});
  return product;
}

void add_product(const Tensor& sum, const Tensor& a, const Tensor& b, Precision precision) {
  if (a.size() > 0 && b.size() > 0) multiply_into(sum, a, b, precision, {.residual = sum});
}

Tensor conv(const Tensor& x, const Tensor& weight, const Window& window, int64_t groups,
            Epilogue epilogue) {
  if (has_tracked_input(x, weight, epilogue)) {
    return tracked_conv(x, weight, window, groups, std::move(epilogue));
  }
  require_floating("conv", x);
  const DType type = product_type("conv", x, weight);
  const Shape shape = conv_shape(x.shape(), weight.shape(), window, groups);
  Device& device = common_device({x, weight});
  if (x.size() == 0 || weight.size() == 0) {
    return apply_epilogue(full(shape, 0, type, device), epilogue, 1);
  }
  const Tensor output = prepare_output(epilogue, shape, 1, device);
  const Precision precision = precision_of_conv(type, weight.shape());
  device.conv(as_image(x, device, precision), as_kernel(weight, precision, device), window, groups,
              epilogue, output);
  return cast(output, type);
}

Tensor conv_grad_input(const Tensor& gradient, const Tensor& weight, const Window& window,
                       int64_t groups, const Shape& input_shape) {
  if (is_tracked(gradient) || is_tracked(weight)) {
    return tracked_conv_grad_input(gradient, weight, window, groups, input_shape);
  }
  require_floating("transposed conv", gradient);
  const DType type = product_type("transposed conv", gradient, weight);
  const Shape expected = conv_shape(input_shape, weight.shape(), window, groups);
  if (gradient.shape() != expected) {
    throw InputError("a transposed conv by a weight {} gives {} from {}, not from {}",
                     to_string(weight.shape()), to_string(input_shape), to_string(expected),
                     to_string(gradient.shape()));
  }
  Device& device = common_device({gradient, weight});
  if (gradient.size() == 0 || element_count(input_shape) == 0) {
    return full(input_shape, 0, type, device);
  }
  const Tensor output = empty_image(input_shape, kFloat, device);
  const Precision precision = precision_of_conv(type, weight.shape());
  device.conv_grad_input(as_image(gradient, device, precision),
                         as_kernel(weight, precision, device), window, groups, output);
  return cast(output, type);
}

Tensor conv_grad_weight(const Tensor& x, const Tensor& gradient, const Window& window,
                        int64_t groups, const Shape& weight_shape) {
  require_untracked(x, "conv_grad_weight");
  require_untracked(gradient, "conv_grad_weight");
  require_floating("conv", x);
  const DType type = product_type("conv", x, gradient);
  require_gradient_shape(gradient, conv_shape(x.shape(), weight_shape, window, groups));
  Device& device = common_device({x, gradient});
  if (x.size() == 0 || gradient.size() == 0) return full(weight_shape, 0, type, device);
  const Tensor output = Tensor::empty(weight_shape, kFloat, device);
  const Precision precision = precision_of_conv(type, weight_shape);
  device.conv_grad_weight(as_image(x, device, precision), as_image(gradient, device, precision),
                          window, groups, output);
  return cast(output, type);
}

Tensor pool(const Tensor& x, const Pooling& pooling, Tensor* indices) {
  if (is_tracked(x)) return tracked_pool(x, pooling, indices);
  const bool is_max = pooling.op == PoolOp::kMax;
  // float32 holds integers of up to 16 bits exactly.
  if (!is_max || size_of(x.dtype()) > 2) require_floating("pooling", x);
  if (indices != nullptr && !is_max) throw InputError("only max pooling has indices");
  const Shape shape = windowed_shape(x.shape(), pooling.kernel, pooling.window, pooling.round_up);
  Device& device = x.device();
  const Tensor output = empty_image(shape, kFloat, device);
  const Tensor positions =
      indices == nullptr ? Tensor() : empty_image(shape, DType::kInt64, device);
  if (output.size() > 0) {
    if (x.size() == 0) throw InputError("cannot pool the empty input {}", to_string(x.shape()));
    device.pool(as_image(x, device), pooling, output, positions);
  }
  if (indices != nullptr) *indices = positions;
  return cast(output, x.dtype());
}

Tensor pool_grad(const Tensor& gradient, const Tensor& indices, const Pooling& pooling,
                 const Shape& input_shape) {
  require_untracked(gradient, "pool_grad");
  require_floating("pooling", gradient);
  require_gradient_shape(
      gradient, windowed_shape(input_shape, pooling.kernel, pooling.window, pooling.round_up));
  Device& device = gradient.device();
  if (gradient.size() == 0) return full(input_shape, 0, gradient.dtype(), device);
  Tensor positions;
  if (pooling.op == PoolOp::kMax) {
    require_gradient_shape(gradient, indices.shape());
    positions = channels_last(to_device(cast(indices, DType::kInt64), device));
  }
  const Tensor output = empty_image(input_shape, kFloat, device);
  device.pool_grad(as_image(gradient, device), positions, pooling, output);
  return cast(output, gradient.dtype());
}

Tensor softmax(const Tensor& x, int64_t axis) {
  if (is_tracked(x)) return tracked_softmax(x, axis);
  require_floating("softmax", x);
  axis = normalize_axis(axis, x.rank());
  if (x.size() == 0) return x;
  const Tensor moved = move_axis(cast(x, kFloat), axis, x.rank() - 1);
  const Tensor rows = row_major(reshape(moved, {-1, x.dim(axis)}));
  Tensor output = Tensor::empty(rows.shape(), kFloat, x.device());
  if (!x.device().softmax(rows, output)) {
    output = map(MapOp::kExp, rows - reduce(ReduceOp::kMax, rows, {1}));
    const Tensor totals = reduce(ReduceOp::kSum, output, {1});
    output = std::move(output) / totals;
  }
  return cast(move_axis(reshape(output, moved.shape()), x.rank() - 1, axis), x.dtype());
}

Tensor layer_norm(const Tensor& x, const Tensor& scale, const Tensor& bias, float epsilon) {
  if (is_tracked(x) || is_tracked(scale) || is_tracked(bias)) {
    return tracked_layer_norm(x, scale, bias, epsilon);
  }
  require_floating("layer normalization", x);
  const int64_t length = x.dim(-1);
  Device& device = x.device();
  const Tensor factors = as_float_vector(scale, length, "scale", device);
  const Tensor shifts = as_float_vector(bias, length, "bias", device);
  if (x.size() == 0) return x;
  const Tensor rows = row_major(reshape(cast(x, kFloat), {-1, length}));
  Tensor output = Tensor::empty(rows.shape(), kFloat, device);
  if (!device.layer_norm(rows, factors, shifts, epsilon, output)) {
    output = rows - mean(rows, {1});
    const Tensor deviation = map(MapOp::kSqrt, mean(map(MapOp::kSquare, output), {1}) + epsilon);
    output = std::move(output) / deviation;
    if (factors.defined()) output = std::move(output) * factors;
    if (shifts.defined()) output = std::move(output) + shifts;
  }
  return cast(reshape(output, x.shape()), x.dtype());
}

}  // namespace wring
