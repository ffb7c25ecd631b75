// Marks through the operators that move elements.
#include <algorithm>

#include "core/runtime/padding/marks.h"
#include "core/runtime/padding/resampling.h"
#include "core/runtime/padding/rules.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Empty if the input is absent.
std::vector<int64_t> integers_of(const MarkedStep& step, size_t input) {
  const bool is_given = input < step.inputs.size() && step.inputs[input].integers.defined();
  return is_given ? step.inputs[input].integers.to_vector<int64_t>() : std::vector<int64_t>();
}

// Runs the node itself on `marks`, in place of its first input.
Tensor moved_by_kernel(const MarkedStep& step, const Tensor& marks) {
  if (!marks.defined()) return {};
  Tensors inputs = {broadcast_to(marks, step.first().shape)};
  for (const MarkedInput& input : std::span(step.inputs).subspan(1)) {
    inputs.push_back(input.integers.defined() ? to_device(input.integers, host()) : Tensor());
  }
  NodeReader reader(step.node, step.opset);
  return compacted_marks(find_operator(step.node)->build(reader)(inputs).at(step.output));
}

Tensor mark_moved(const MarkedStep& step) { return moved_by_kernel(step, step.first().marks); }

Tensor mark_reshaped(const MarkedStep& step) {
  return reshaped_marks(step.first().marks, step.first().shape, step.shape);
}

Tensor mark_expanded(const MarkedStep& step) { return step.first().marks; }

// A single position, such as the first or the last token, stands for its whole row.
Tensor pooled_where_one_is_taken(const MarkedStep& step) {
  std::vector<int64_t> axes;
  for (int64_t axis = 0; axis < step.rank(); ++axis) {
    if (step.shape[axis] == 1) axes.push_back(axis);
  }
  return pooled_marks(step.first().marks, axes);
}

Tensor mark_split(const MarkedStep& step) {
  return moved_by_kernel(step, pooled_where_one_is_taken(step));
}

// An end that counts from the back would shorten each row, were there no padding.
Tensor mark_slice(const MarkedStep& step) {
  Tensor marks = pooled_where_one_is_taken(step);
  const std::vector<int64_t> ends = integers_of(step, 2);
  const std::vector<int64_t> axes = integers_of(step, 3);
  const std::vector<int64_t> strides = integers_of(step, 4);
  for (size_t i = 0; i < ends.size(); ++i) {
    if (ends[i] >= 0 || (!strides.empty() && strides[i] < 0)) continue;
    const int64_t axis = normalize_axis(axes.empty() ? i : axes[i], step.rank());
    marks = strided_marks(marks, axis, step.first().shape[axis], 1, ends[i]);
  }
  return moved_by_kernel(step, marks);
}

Tensor mark_gather(const MarkedStep& step) {
  const MarkedInput& indices = step.inputs[1];
  const int64_t index_rank = std::ssize(indices.shape);
  const int64_t axis = normalize_axis(step.node.integer("axis", 0), step.rank() - index_rank + 1);
  Tensor marks = step.first().marks;
  if (marks.defined() && marks.dim(axis) > 1 && indices.integers.size() > 1) {
    marks = compacted_marks(take(marks, to_device(indices.integers, host()), axis));
  } else if (marks.defined()) {
    marks = squeeze(pooled_marks(marks, {axis}), axis);
    for (int64_t added = 0; added < index_rank; ++added) marks = unsqueeze(marks, axis);
  }
  if (!indices.marks.defined()) return marks;
  Shape placed(step.rank(), 1);
  std::ranges::copy(indices.marks.shape(), placed.begin() + axis);
  return least_marks(marks, reshape(indices.marks, placed));
}

Tensor mark_gather_elements(const MarkedStep& step) {
  return least_marks(mark_split(step), step.inputs[1].marks);
}

Tensor mark_one_hot(const MarkedStep& step) {
  const Tensor& marks = step.first().marks;
  if (!marks.defined()) return {};
  return unsqueeze(marks, normalize_axis(step.node.integer("axis", -1), step.rank()));
}

// What is added around a row is for a window to slide over, and belongs to the row. More than one
// element at the end alone rounds the length up, and is padding.
Tensor mark_pad(const MarkedStep& step) {
  Tensor marks = step.first().marks;
  const std::vector<int64_t> pads = integers_of(step, 1);
  const std::vector<int64_t> axes = integers_of(step, 3);
  for (size_t i = 0; i < pads.size() / 2; ++i) {
    const int64_t axis = normalize_axis(axes.empty() ? i : axes[i], step.rank());
    const int64_t total = pads[i] + pads[pads.size() / 2 + i];
    if (step.shape[axis] == step.first().shape[axis]) continue;
    marks = strided_marks(marks, axis, step.shape[axis], 1, pads[i] == 0 && total > 1 ? 0 : total);
  }
  return marks;
}

Tensor mark_concat(const MarkedStep& step) {
  const int64_t axis = normalize_axis(step.node.integer("axis", 0), step.rank());
  std::vector<MarkedInput> parts = step.inputs;
  std::erase_if(parts, [&](const MarkedInput& part) { return part.shape[axis] == 0; });
  // A part with no padding of its own, such as a class token or a pooled vector beside each token,
  // has that of the others across the axis.
  const auto is_masked = [](const MarkedInput& part) { return has_masked(part.marks); };
  const bool any_is_masked = std::ranges::any_of(parts, is_masked);
  Tensor across;
  Shape common(step.rank(), 1);
  for (const MarkedInput& part : parts) {
    if (!part.marks.defined()) continue;
    const Tensor pooled = pooled_marks(part.marks, {axis});
    common = broadcast_shapes(common, pooled.shape());
    if (any_is_masked && !is_masked(part)) continue;
    across = across.defined() ? map(MapOp::kMax, across, pooled) : pooled;
  }
  if (!across.defined()) return {};
  Tensors pieces;
  for (const MarkedInput& part : parts) {
    common[axis] = part.shape[axis];
    pieces.push_back(
        broadcast_to(is_masked(part) ? part.marks : least_marks(part.marks, across), common));
  }
  const Tensor marks = compacted_marks(concatenate(pieces, axis));
  const bool is_of_steps = parts.size() > 2 && std::ssize(parts) == step.shape[axis];
  return is_of_steps ? marks_of_steps(marks, step.shape, axis, step.trace) : marks;
}

// A sequence has one set of marks, which is true of all its items.
Tensor mark_split_to_sequence(const MarkedStep& step) {
  const int64_t axis = step.node.integer("axis", 0);
  const Tensor marks = pooled_marks(step.first().marks, {axis});
  return marks.defined() && marks.rank() > step.rank() ? squeeze(marks, axis) : marks;
}

Tensor mark_sequence(const MarkedStep& step) {
  Tensor marks;
  for (const MarkedInput& input : step.inputs) {
    if (input.shape.size() != step.shape.size()) continue;
    const Tensor own = fitted_marks(input.marks, step.shape);
    if (own.defined()) marks = marks.defined() ? map(MapOp::kMax, marks, own) : own;
  }
  return marks;
}

Tensor mark_concat_from_sequence(const MarkedStep& step) {
  const int64_t axis = normalize_axis(step.node.integer("axis", 0), step.rank());
  Tensor marks = step.first().marks;
  if (!marks.defined()) return {};
  if (step.node.integer("new_axis", 0) != 0) {
    marks = unsqueeze(marks, axis);
  } else if (step.first().shape[axis] > 1) {
    return marks;
  }
  return marks_of_steps(marks, step.shape, axis, step.trace);
}

}  // namespace

MarkRules layout_mark_rules() {
  return {
      {"Compress", mark_moved},
      {"Concat", mark_concat},
      {"ConcatFromSequence", mark_concat_from_sequence},
      {"DepthToSpace", mark_moved},
      {"Expand", mark_expanded},
      {"Flatten", mark_reshaped},
      {"Gather", mark_gather},
      {"GatherElements", mark_gather_elements},
      {"GatherND", mark_moved},
      {"OneHot", mark_one_hot},
      {"Pad", mark_pad},
      {"Reshape", mark_reshaped},
      {"ReverseSequence", mark_moved},
      {"SequenceAt", mark_expanded},
      {"SequenceConstruct", mark_sequence},
      {"SequenceInsert", mark_sequence},
      {"Slice", mark_slice},
      {"SpaceToDepth", mark_moved},
      {"Split", mark_split},
      {"SplitToSequence", mark_split_to_sequence},
      {"Squeeze", mark_reshaped},
      {"Tile", mark_moved},
      {"Transpose", mark_moved},
      {"Unsqueeze", mark_reshaped},
  };
}

}  // namespace wring
