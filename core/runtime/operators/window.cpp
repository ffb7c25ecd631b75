#include "core/runtime/operators/window.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Keeps products of attributes from overflowing.
constexpr int64_t kLargest = int64_t{1} << 30;

Shape or_default(const char* attribute, const Shape& values, size_t count, int64_t fallback) {
  if (values.empty()) return Shape(count, fallback);
  if (values.size() != count) {
    throw InputError("attribute '{}' is {}, but this input needs {} values", attribute, values,
                     count);
  }
  return values;
}

}  // namespace

Shape read_sizes(NodeReader& node, const std::string& attribute, int64_t least) {
  Shape sizes = node.get<Shape>(attribute, {});
  if (std::ranges::any_of(sizes, [=](int64_t size) { return size < least || size > kLargest; })) {
    node.refuse(attribute, fmt::format("is {}, but must be from {} to {}", sizes, least, kLargest));
  }
  return sizes;
}

int64_t read_count(NodeReader& node, const std::string& attribute) {
  const auto count = node.get<int64_t>(attribute, 1);
  if (count < 1 || count > kLargest) {
    node.refuse(attribute, fmt::format("is {}, but must be from 1 to {}", count, kLargest));
  }
  return count;
}

WindowAttributes::WindowAttributes(NodeReader& node)
    : kernel_(read_sizes(node, "kernel_shape", 1)),
      strides_(read_sizes(node, "strides", 1)),
      dilations_(read_sizes(node, "dilations", 1)),
      pads_(read_sizes(node, "pads", 0)),
      auto_pad_(node.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"})) {
  if (auto_pad_ != "NOTSET" && std::ranges::any_of(pads_, std::identity())) {
    node.refuse("pads", "cannot be given together with auto_pad");
  }
}

Shape WindowAttributes::kernel_of(const Tensor& weight) const {
  Shape kernel = spatial_sizes(weight.shape());
  if (!kernel_.empty() && kernel_ != kernel) {
    throw InputError("attribute 'kernel_shape' is {}, but the weight has shape {}", kernel_,
                     to_string(weight.shape()));
  }
  return kernel;
}

Window WindowAttributes::explicit_window(size_t spatial_axes) const {
  const Shape pads = or_default("pads", pads_, 2 * spatial_axes, 0);
  const auto middle = pads.begin() + std::ssize(pads) / 2;
  return {or_default("strides", strides_, spatial_axes, 1),
          or_default("dilations", dilations_, spatial_axes, 1), Shape(pads.begin(), middle),
          Shape(middle, pads.end())};
}

Window WindowAttributes::window_over(const Shape& input, const Shape& kernel) const {
  if (input.size() != kernel.size() + 2) {
    throw InputError("a kernel {} does not have the spatial axes of the input {}",
                     to_string(kernel), to_string(input));
  }
  Window window = explicit_window(kernel.size());
  for (size_t axis = 0; pads_to_same_size() && axis < kernel.size(); ++axis) {
    const int64_t size = input[axis + 2];
    const int64_t last_start = (size - 1) / window.strides[axis] * window.strides[axis];
    const int64_t extent = (kernel[axis] - 1) * window.dilations[axis] + 1;
    split_padding(window, axis, std::max<int64_t>(last_start + extent - size, 0));
  }
  return window;
}

void WindowAttributes::split_padding(Window& window, size_t axis, int64_t total) const {
  window.pads_before[axis] = auto_pad_ == "SAME_UPPER" ? total / 2 : total - total / 2;
  window.pads_after[axis] = total - window.pads_before[axis];
}

Shape spatial_sizes(const Shape& shape) {
  if (shape.size() < 3) {
    throw InputError("shape {} needs a spatial axis after its first two", to_string(shape));
  }
  return {shape.begin() + 2, shape.end()};
}

std::vector<int64_t> spatial_axes(const Tensor& x) {
  std::vector<int64_t> axes = all_axes(x);
  std::erase_if(axes, [](int64_t axis) { return axis < 2; });
  return axes;
}

Tensor tap_coordinates(const Shape& places, const Shape& kernel, const Window& window,
                       size_t axis) {
  const auto steps = [axis](const Shape& sizes, int64_t step) {
    const Tensor along = along_axis(iota(sizes[axis]), axis, std::ssize(sizes));
    return reshape(broadcast_to(along, sizes), {element_count(sizes)}) * Tensor::scalar(step);
  };
  return unsqueeze(steps(places, window.strides[axis]), 1) + steps(kernel, window.dilations[axis]) -
         Tensor::scalar(window.pads_before[axis]);
}

}  // namespace wring
