#include "core/runtime/layer_matrix.h"

#include "core/files/onnx.h"
#include "core/runtime/operators/window.h"
#include "core/runtime/padding/marks.h"
#include "core/runtime/padding/rules.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int64_t kAnyOpset = 13;  // a window's attributes are the same in all

Window window_of(const Node& convolution, const Shape& input, const Shape& weight) {
  NodeReader reader(convolution, kAnyOpset);
  return WindowAttributes(reader).window_over(input, spatial_sizes(weight));
}

Tensor padded(const Tensor& x, const Window& window) {
  Shape before{0, 0};
  Shape after{0, 0};
  before.insert(before.end(), window.pads_before.begin(), window.pads_before.end());
  after.insert(after.end(), window.pads_after.begin(), window.pads_after.end());
  if (before == Shape(x.rank()) && after == before) return x;
  return pad(x, before, after, full({}, 0, x.dtype(), x.device()));
}

// A view of `x` as [groups, samples, places..., channels of a group, taps...].
Tensor patches(const Tensor& x, const Window& window, const Shape& weight, int64_t groups) {
  const Shape kernel = spatial_sizes(weight);
  const Shape places = spatial_sizes(windowed_shape(x.shape(), kernel, window));
  const Tensor source = padded(x, window);
  const Shape& steps = source.strides();
  Shape shape{groups, x.dim(0)};
  Shape strides{steps[1] * weight[1], steps[0]};
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    shape.push_back(places[axis]);
    strides.push_back(steps[axis + 2] * window.strides[axis]);
  }
  shape.push_back(weight[1]);
  strides.push_back(steps[1]);
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    shape.push_back(kernel[axis]);
    strides.push_back(steps[axis + 2] * window.dilations[axis]);
  }
  return {source.storage(), source.dtype(), shape, strides, source.offset()};
}

Tensor with_channels_last(const Tensor& x) {
  std::vector<int64_t> order = spatial_axes(x);
  order.insert(order.begin(), 0);
  order.push_back(1);
  return permute(x, order);
}

}  // namespace

std::optional<LayerMatrix> LayerMatrix::of(const Node& node, const Shape& weight_shape) {
  const std::optional<WeightMatrix> matrix = WeightMatrix::of(node, weight_shape);
  return matrix ? std::optional(LayerMatrix(node, *matrix)) : std::nullopt;
}

LayerMatrix::LayerMatrix(Node node, WeightMatrix matrix)
    : WeightMatrix(std::move(matrix)), node_(std::move(node)) {}

Tensor LayerMatrix::input_rows(const Tensor& x) const {
  const Shape shape{groups(), -1, columns()};
  if (is_convolution()) {
    const Window window = window_of(node_, x.shape(), weight_shape());
    return reshape(patches(x, window, weight_shape(), groups()), shape);
  }
  return reshape(transposes_operand(node_, 0) ? swap_axes(x, 0, 1) : x, shape);
}

Tensor LayerMatrix::output_rows(const Tensor& y) const {
  const Tensor rows = is_convolution() ? with_channels_last(y) : y;
  return swap_axes(reshape(rows, {-1, groups(), outputs()}), 0, 1);
}

Shape LayerMatrix::output_shape(const Shape& input) const {
  if (is_convolution()) {
    Shape shape = windowed_shape(input, spatial_sizes(weight_shape()),
                                 window_of(node_, input, weight_shape()));
    shape[1] = weight_shape()[0];
    return shape;
  }
  Shape shape = transposes_operand(node_, 0) ? Shape{input[1], input[0]} : input;
  shape.back() = outputs();
  return shape;
}

Tensor LayerMatrix::output_marks(const Tensor& marks, const Shape& input) const {
  if (!marks.defined()) return {};
  PaddingTrace trace;
  // A view with no memory of its own stands in for the output.
  Values outputs = {{broadcast_to(Tensor::scalar(0.0F), output_shape(input))}};
  mark_outputs(node_, kOldestOpset, {{input, marks}, {weight_shape()}}, outputs, trace);
  return pooled_marks(outputs[0].marks, {is_convolution() ? 1 : -1});
}

Tensor LayerMatrix::valid_rows(const Tensor& valid, const Shape& input) const {
  const Tensor whole = broadcast_to(valid, output_shape(input));
  const Tensor one_channel = slice(whole, is_convolution() ? 1 : -1, 0, 1);
  return reshape(cast(one_channel, DType::kFloat32), {1, -1, 1});
}

}  // namespace wring
