// Pooling, and the operators that put a window's values back.
#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/runtime/operators/window.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

class PoolAttributes {
 public:
  PoolAttributes(NodeReader& node, PoolOp op)
      : op_(op), window_(node), round_up_(node.flag("ceil_mode", false)) {
    if (window_.kernel().empty()) node.refuse("kernel_shape", "is missing");
  }

  Pooling over(const Tensor& x) const {
    return {op_, window_.kernel(), window_.window_over(x.shape(), window_.kernel()), round_up_};
  }

 private:
  PoolOp op_;
  WindowAttributes window_;
  bool round_up_;
};

// Positions within a channel become positions within the whole of `x`.
Tensor flat_indices(Tensor positions, const Tensor& x, bool column_major) {
  Shape sizes = spatial_sizes(x.shape());
  const int64_t area = element_count(sizes);
  if (column_major) {
    std::ranges::reverse(sizes);
    const Tensor numbered = reshape(iota(area), sizes);
    std::vector<int64_t> reversed = all_axes(numbered);
    std::ranges::reverse(reversed);
    positions = take(reshape(permute(numbered, reversed), {area}), positions, 0);
  }
  Shape planes = x.shape();
  std::fill(planes.begin() + 2, planes.end(), 1);
  return std::move(positions) + reshape(iota(element_count(planes)) * Tensor::scalar(area), planes);
}

Kernel build_max_pool(NodeReader& node) {
  return [attributes = PoolAttributes(node, PoolOp::kMax), wants_indices = node.wants_output(1),
          column_major = node.flag("storage_order", false)](Tensors& inputs) {
    const Tensor& x = inputs[0];
    Tensor positions;
    Tensors outputs = single(pool(x, attributes.over(x), wants_indices ? &positions : nullptr));
    if (wants_indices) outputs.push_back(flat_indices(std::move(positions), x, column_major));
    return outputs;
  };
}

Kernel build_average_pool(NodeReader& node) {
  const PoolOp op =
      node.flag("count_include_pad", false) ? PoolOp::kAverageWithPadding : PoolOp::kAverage;
  return [attributes = PoolAttributes(node, op)](Tensors& inputs) {
    return single(pool(inputs[0], attributes.over(inputs[0])));
  };
}

double read_norm_order(NodeReader& node) {
  const auto order = node.get<int64_t>("p", 2);
  if (order < 1) node.refuse("p", "must be at least 1");
  return static_cast<double>(order);
}

Tensor magnitude_to_power(const Tensor& x, double exponent) {
  return map(MapOp::kPow, map(MapOp::kAbs, cast(x, DType::kFloat32)),
             Tensor::scalar(static_cast<float>(exponent)));
}

Kernel build_lp_pool(NodeReader& node) {
  return [attributes = PoolAttributes(node, PoolOp::kAverageWithPadding),
          order = read_norm_order(node)](Tensors& inputs) {
    const Tensor& x = inputs[0];
    Pooling pooling = attributes.over(x);
    // Padding that covers every partial window makes each average one of a whole kernel.
    const Shape shape = windowed_shape(x.shape(), pooling.kernel, pooling.window, pooling.round_up);
    for (size_t axis = 0; axis < pooling.kernel.size(); ++axis) {
      Window& window = pooling.window;
      const int64_t end = (shape[axis + 2] - 1) * window.strides[axis] - window.pads_before[axis] +
                          (pooling.kernel[axis] - 1) * window.dilations[axis] + 1;
      window.pads_after[axis] = std::max<int64_t>(end - x.shape()[axis + 2], 0);
    }
    pooling.round_up = false;
    const Tensor sums = pool(magnitude_to_power(x, order), pooling) *
                        static_cast<double>(element_count(pooling.kernel));
    return single(cast(magnitude_to_power(sums, 1 / order), x.dtype()));
  };
}

Kernel build_global_average_pool(NodeReader& /*node*/) {
  return [](Tensors& inputs) { return single(mean(inputs[0], spatial_axes(inputs[0]))); };
}

Kernel build_global_max_pool(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    return single(reduce(ReduceOp::kMax, inputs[0], spatial_axes(inputs[0])));
  };
}

Kernel build_global_lp_pool(NodeReader& node) {
  return [order = read_norm_order(node)](Tensors& inputs) {
    const Tensor& x = inputs[0];
    const Tensor sums = reduce(ReduceOp::kSum, magnitude_to_power(x, order), spatial_axes(x));
    return single(cast(magnitude_to_power(sums, 1 / order), x.dtype()));
  };
}

Kernel build_max_unpool(NodeReader& node) {
  return [attributes = WindowAttributes(node)](Tensors& inputs) {
    const Tensor& x = inputs[0];
    const Window window = attributes.window_over(x.shape(), attributes.kernel());
    Shape shape = x.shape();
    for (size_t axis = 0; axis < attributes.kernel().size(); ++axis) {
      shape[axis + 2] = (shape[axis + 2] - 1) * window.strides[axis] + attributes.kernel()[axis] -
                        window.pads_before[axis] - window.pads_after[axis];
    }
    const Tensor wanted = optional_input(inputs, 2);
    if (wanted.defined() && wanted.to_vector<int64_t>() != shape) {
      throw InputError(
          "output_shape is {}, not {}, and ONNX and its runtimes disagree on which of the two the "
          "indices refer to; unpool without output_shape, then pad",
          to_string(wanted.to_vector<int64_t>()), to_string(shape));
    }
    Tensor zeros = full({element_count(shape)}, 0, x.dtype(), x.device());
    return single(reshape(scatter(ScatterOp::kAssign, std::move(zeros),
                                  reshape(inputs[1], {x.size()}), reshape(x, {x.size()}), 0),
                          shape));
  };
}

Kernel build_col2im(NodeReader& node) {
  return [attributes = WindowAttributes(node)](Tensors& inputs) {
    const Tensor& x = inputs[0];
    const Shape kernel = inputs[2].to_vector<int64_t>();
    Shape shape = inputs[1].to_vector<int64_t>();
    shape.insert(shape.begin(), {x.dim(0), 1});
    const Window window = attributes.window_over(shape, kernel);
    const Shape places = spatial_sizes(windowed_shape(shape, kernel, window));
    const int64_t taps = element_count(kernel);
    if (x.rank() != 3 || x.dim(1) % taps != 0 || x.dim(2) != element_count(places)) {
      throw InputError("the input must be [N, C * {}, {}] for this image and block", taps,
                       element_count(places));
    }
    shape[1] = x.dim(1) / taps;

    // Sums into the padded image, then crops it.
    Tensor positions = Tensor::scalar<int64_t>(0);
    Shape crop_before = {0, 0};
    Shape crop_after = {0, 0};
    for (size_t axis = 0; axis < kernel.size(); ++axis) {
      crop_before.push_back(-window.pads_before[axis]);
      crop_after.push_back(-window.pads_after[axis]);
      shape[axis + 2] += window.pads_before[axis] + window.pads_after[axis];
      positions = positions * Tensor::scalar(shape[axis + 2]) +
                  tap_coordinates(places, kernel, window, axis) +
                  Tensor::scalar(window.pads_before[axis]);
    }
    const Tensor columns = reshape(x, {shape[0] * shape[1], positions.size()});
    positions = reshape(swap_axes(positions, 0, 1), {1, positions.size()});
    Tensor sums =
        full({columns.dim(0), element_count(spatial_sizes(shape))}, 0, x.dtype(), x.device());
    sums = scatter(ScatterOp::kAdd, std::move(sums), broadcast_to(positions, columns.shape()),
                   columns, 1);
    return single(pad(reshape(sums, shape), crop_before, crop_after, full({}, 0, x.dtype())));
  };
}

}  // namespace

OperatorTable pooling_operators() {
  return {
      {"AveragePool", build_average_pool},
      {"Col2Im", build_col2im},
      {"GlobalAveragePool", build_global_average_pool},
      {"GlobalLpPool", build_global_lp_pool},
      {"GlobalMaxPool", build_global_max_pool},
      {"LpPool", build_lp_pool},
      {"MaxPool", build_max_pool},
      {"MaxUnpool", build_max_unpool},
  };
}

}  // namespace wring
