#include "core/runtime/padding/marks.h"

#include <algorithm>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

bool changes_along(const Tensor& marks, int64_t axis) {
  const Tensor same = row_major(map(MapOp::kEqual, marks, slice(marks, axis, 0, 1)));
  return !std::ranges::all_of(same.values<bool>(), std::identity());
}

bool holds_level(const Tensor& marks, float level) {
  if (!marks.defined()) return false;
  const Tensor dense = row_major(marks);
  return std::ranges::find(dense.values<float>(), level) != dense.values<float>().end();
}

}  // namespace

Tensor valid_elements(const Tensor& marks) {
  if (!holds_level(marks, kMaskedMark) && !holds_level(marks, kRepeatMark)) return {};
  return map(MapOp::kEqual, marks, Tensor::scalar(kRealMark));
}

bool has_masked(const Tensor& marks) { return holds_level(marks, kMaskedMark); }

Tensor least_marks(const Tensor& first, const Tensor& second) {
  if (!first.defined()) return second;
  return second.defined() ? map(MapOp::kMin, first, second) : first;
}

Tensor pooled_marks(const Tensor& marks, const std::vector<int64_t>& axes) {
  return marks.defined() ? reduce(ReduceOp::kMax, marks, axes) : marks;
}

Tensor compacted_marks(Tensor marks) {
  if (!marks.defined() || marks.size() == 0) return {};
  // The repeats of a view go first, since finding them reads nothing.
  for (const bool reads : {false, true}) {
    for (int64_t axis = marks.rank() - 1; axis >= 0; --axis) {
      if (marks.dim(axis) == 1) continue;
      const bool changes = reads ? changes_along(marks, axis) : marks.strides()[axis] != 0;
      if (!changes) marks = slice(marks, axis, 0, 1);
    }
  }
  return row_major(marks);
}

Tensor fitted_marks(Tensor marks, const Shape& shape) {
  if (!marks.defined() || marks.size() == 0 || element_count(shape) == 0) return {};
  while (marks.rank() < std::ssize(shape)) marks = unsqueeze(marks, 0);
  while (marks.rank() > std::ssize(shape)) marks = squeeze(pooled_marks(marks, {0}), 0);
  for (int64_t axis = 0; axis < marks.rank(); ++axis) {
    if (marks.dim(axis) != 1 && marks.dim(axis) != shape[axis]) marks = pooled_marks(marks, {axis});
  }
  return marks;
}

Tensor reshaped_marks(const Tensor& marks, const Shape& from, const Shape& to) {
  if (!marks.defined()) return {};
  // Runs of axes with as many elements on both sides are written out only if the marks change
  // within them.
  Shape before = marks.shape();
  Shape after(to.size(), 1);
  for (size_t old_axis = 0, new_axis = 0; old_axis < from.size() && new_axis < to.size();) {
    const size_t old_start = old_axis;
    const size_t new_start = new_axis;
    int64_t old_count = from[old_axis++];
    int64_t new_count = to[new_axis++];
    while (old_count != new_count) {
      if (old_count < new_count) {
        old_count *= from.at(old_axis++);
      } else {
        new_count *= to.at(new_axis++);
      }
    }
    if (element_count({before.begin() + old_start, before.begin() + old_axis}) == 1) continue;
    std::copy(from.begin() + old_start, from.begin() + old_axis, before.begin() + old_start);
    std::copy(to.begin() + new_start, to.begin() + new_axis, after.begin() + new_start);
  }
  return compacted_marks(reshape(broadcast_to(marks, before), after));
}

std::vector<int64_t> axes_that_fit(const Shape& mask, const Shape& shape) {
  std::vector<int64_t> axes;
  for (int64_t axis = 1; axis + std::ssize(mask) - 1 <= std::ssize(shape); ++axis) {
    if (std::equal(mask.begin() + 1, mask.end(), shape.begin() + axis)) axes.push_back(axis);
  }
  return axes;
}

Tensor placed_marks(const Tensor& mask, int64_t axis, int64_t rank) {
  Shape shape(rank, 1);
  shape[0] = mask.dim(0);
  std::copy(mask.shape().begin() + 1, mask.shape().end(), shape.begin() + axis);
  return reshape(mask, shape);
}

Tensor marks_of_steps(const Tensor& step, const Shape& shape, int64_t axis,
                      const PaddingTrace& trace) {
  const Tensor& mask = trace.mask;
  if (!step.defined() || !mask.defined() || mask.rank() != 2 || shape[axis] != mask.dim(1) ||
      has_masked(step)) {
    return step;
  }
  // The rows come next to the steps, or the tensor is a list of features and not of steps.
  const int64_t rows = 1 - axis;
  if (axis > 1 || shape.size() < 3 || shape[rows] != mask.dim(0)) return step;
  return least_marks(step, swap_axes(placed_marks(mask, 1, std::ssize(shape)), 0, rows));
}

}  // namespace wring
