// Operators that read a tensor's shape, or view it in another.
#include "core/runtime/operators/shapes.h"

#include <algorithm>
#include <numeric>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

std::vector<int64_t> sorted_axes(const Tensor& given, int64_t rank) {
  std::vector<int64_t> axes = given.to_vector<int64_t>();
  for (int64_t& axis : axes) axis = normalize_axis(axis, rank);
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) throw InputError("an axis is named twice");
  return axes;
}

Kernel build_identity(NodeReader& /*node*/) {
  return [](Tensors& inputs) { return single(std::move(inputs[0])); };
}

Kernel build_shape(NodeReader& node) {
  const auto start = node.get<int64_t>("start", 0);
  const auto end = node.find<int64_t>("end");
  return [=](Tensors& inputs) {
    const Shape& shape = inputs[0].shape();
    const int64_t rank = inputs[0].rank();
    const auto [first, count] = slice_range(start, end.value_or(rank), 1, rank);
    return single(Tensor::of(Shape(shape.begin() + first, shape.begin() + first + count)));
  };
}

Kernel build_size(NodeReader& /*node*/) {
  return [](Tensors& inputs) { return single(Tensor::scalar(inputs[0].size())); };
}

Kernel build_reshape(NodeReader& node) {
  const bool zero_is_a_size = node.flag("allowzero", false);
  return [=](Tensors& inputs) {
    Shape shape = inputs[1].to_vector<int64_t>();
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (shape[axis] == 0 && !zero_is_a_size) shape[axis] = inputs[0].dim(axis);
    }
    return single(reshape(inputs[0], std::move(shape)));
  };
}

Kernel build_flatten(NodeReader& node) {
  const auto axis = node.get<int64_t>("axis", 1);
  return [=](Tensors& inputs) {
    const Tensor& x = inputs[0];
    const auto cut = x.shape().begin() + (axis == x.rank() ? axis : normalize_axis(axis, x.rank()));
    return single(reshape(x, {element_count(Shape(x.shape().begin(), cut)),
                              element_count(Shape(cut, x.shape().end()))}));
  };
}

Kernel build_squeeze(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    Tensor x = std::move(inputs[0]);
    const Tensor given = optional_input(inputs, 1);
    if (!given.defined()) {
      Shape shape = x.shape();
      std::erase(shape, 1);
      return single(reshape(x, std::move(shape)));
    }
    const std::vector<int64_t> axes = sorted_axes(given, x.rank());
    for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) x = squeeze(x, *axis);
    return single(std::move(x));
  };
}

Kernel build_unsqueeze(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    Tensor x = std::move(inputs[0]);
    for (int64_t axis : sorted_axes(inputs[1], x.rank() + inputs[1].size())) x = unsqueeze(x, axis);
    return single(std::move(x));
  };
}

Kernel build_transpose(NodeReader& node) {
  const auto order = node.find<std::vector<int64_t>>("perm");
  return [=](Tensors& inputs) {
    if (order) return single(permute(inputs[0], *order));
    std::vector<int64_t> reversed(inputs[0].rank());
    std::iota(reversed.rbegin(), reversed.rend(), 0);
    return single(permute(inputs[0], reversed));
  };
}

Kernel build_expand(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    const Shape shape = broadcast_shapes(inputs[0].shape(), inputs[1].to_vector<int64_t>());
    return single(broadcast_to(inputs[0], shape));
  };
}

Tensor slice_axis(const Tensor& x, int64_t axis, int64_t start, int64_t end, int64_t step) {
  if (step == 0) throw InputError("a step is 0");
  const auto [first, count] = slice_range(start, end, step, x.dim(axis));
  if (count == 0) return slice(x, axis, 0, 0);
  return slice(x, axis, first, count,
               count == 1 ? 1 : step);  // a huge step would overflow a stride
}

Kernel build_slice(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    const std::vector<int64_t> starts = inputs[1].to_vector<int64_t>();
    const std::vector<int64_t> ends = inputs[2].to_vector<int64_t>();
    std::vector<int64_t> axes(starts.size());
    std::iota(axes.begin(), axes.end(), 0);
    std::vector<int64_t> steps(starts.size(), 1);
    if (optional_input(inputs, 3).defined()) axes = inputs[3].to_vector<int64_t>();
    if (optional_input(inputs, 4).defined()) steps = inputs[4].to_vector<int64_t>();
    if (ends.size() != starts.size() || axes.size() != starts.size() ||
        steps.size() != starts.size()) {
      throw InputError("starts, ends, axes and steps must have one length");
    }
    Tensor x = std::move(inputs[0]);
    for (size_t i = 0; i < starts.size(); ++i) {
      x = slice_axis(x, axes[i], starts[i], ends[i], steps[i]);
    }
    return single(std::move(x));
  };
}

Kernel build_split(NodeReader& node) {
  const auto axis = node.get<int64_t>("axis", 0);
  const int64_t count = std::ssize(node.node().outputs);
  if (node.get<int64_t>("num_outputs", count) != count) {
    node.refuse("num_outputs", "differs from the number of outputs");
  }
  return [=](Tensors& inputs) {
    const Tensor given = optional_input(inputs, 1);
    if (given.defined()) {
      if (given.size() != count) throw InputError("{} sizes for {} outputs", given.size(), count);
      return split(inputs[0], axis, given.to_vector<int64_t>());
    }
    const int64_t size = inputs[0].dim(axis);
    std::vector<int64_t> sizes(count, divide_up(size, count));
    sizes.back() = size - sizes.front() * (count - 1);
    return split(inputs[0], axis, sizes);
  };
}

}  // namespace

SliceRange slice_range(int64_t start, int64_t end, int64_t step, int64_t size) {
  if (step == 0 || size == 0) return {0, 0};
  const auto position = [&](int64_t index, int64_t lowest) {
    return std::clamp(index < 0 ? index + size : index, lowest, step > 0 ? size : size - 1);
  };
  const int64_t first = position(start, 0);
  const int64_t distance = position(end, step > 0 ? 0 : -1) - first;
  if (step > 0 ? distance <= 0 : distance >= 0) return {first, 0};
  return {first, 1 + (distance - (step > 0 ? 1 : -1)) / step};
}

Tensors split(const Tensor& x, int64_t axis, const std::vector<int64_t>& sizes) {
  Tensors parts;
  int64_t start = 0;
  for (int64_t size : sizes) {
    if (size < 0 || size > x.dim(axis) - start) break;
    parts.push_back(slice(x, axis, start, size));
    start += size;
  }
  if (parts.size() != sizes.size() || start != x.dim(axis)) {
    throw InputError("an axis of size {} cannot be split into {}", x.dim(axis), to_string(sizes));
  }
  return parts;
}

OperatorTable shape_operators() {
  return {
      {"Expand", build_expand},       {"Flatten", build_flatten},     {"Identity", build_identity},
      {"Reshape", build_reshape},     {"Shape", build_shape},         {"Size", build_size},
      {"Slice", build_slice},         {"Split", build_split},         {"Squeeze", build_squeeze},
      {"Transpose", build_transpose}, {"Unsqueeze", build_unsqueeze},
  };
}

}  // namespace wring
