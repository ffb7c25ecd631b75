#pragma once

#include <vector>

#include "core/runtime/padding.h"

// Arithmetic on marks. Unless it says otherwise, each function takes undefined marks too.
namespace wring {

// The lesser level of each element.
Tensor least_marks(const Tensor& first, const Tensor& second);

// The greatest level along `axes`, which keep a size of 1.
Tensor pooled_marks(const Tensor& marks, const std::vector<int64_t>& axes);

// The same levels, with a size of 1 on each axis along which they do not change.
Tensor compacted_marks(Tensor marks);

// Made to broadcast to `shape`, from its last axis, by pooling each axis that would not.
Tensor fitted_marks(Tensor marks, const Shape& shape);

// Those of a tensor of shape `from`, once it is reshaped to `to`.
Tensor reshaped_marks(const Tensor& marks, const Shape& from, const Shape& to);

bool has_masked(const Tensor& marks);

// The axes after the first at which `shape` has the sizes of the positions of `mask`, which is
// [rows, positions...].
std::vector<int64_t> axes_that_fit(const Shape& mask, const Shape& shape);

// `mask` [rows, positions...] as marks of `rank` axes, with its positions from `axis` on.
Tensor placed_marks(const Tensor& mask, int64_t axis, int64_t rank);

// For a tensor of `shape`, whose `axis` was put together from single steps with the marks `step`.
// Taking one step loses its place, so as many steps as the trace's mask has get the mask again.
Tensor marks_of_steps(const Tensor& step, const Shape& shape, int64_t axis,
                      const PaddingTrace& trace);

}  // namespace wring
