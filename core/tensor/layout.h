#pragma once

#include "core/tensor/tensor.h"

// Views and copies. Throughout core/tensor, a negative axis counts from the end, and arguments
// that do not fit throw InputError with what was received.
namespace wring {

// `axis` in [0, rank).
int64_t normalize_axis(int64_t axis, int64_t rank);
Shape broadcast_shapes(const Shape& a, const Shape& b);

// Views, which share their input's storage.
Tensor permute(const Tensor& x, const std::vector<int64_t>& order);
Tensor swap_axes(const Tensor& x, int64_t first, int64_t second);
Tensor broadcast_to(const Tensor& x, const Shape& shape);
Tensor unsqueeze(const Tensor& x, int64_t axis);
Tensor squeeze(const Tensor& x, int64_t axis);
// `count` elements along `axis`, from index `start`, `step` apart; all must be in range.
Tensor slice(const Tensor& x, int64_t axis, int64_t start, int64_t count, int64_t step = 1);
// A vector as [n, 1, ...], so that it broadcasts along `axis` of a tensor of `rank` dimensions.
Tensor along_axis(const Tensor& vector, int64_t axis, int64_t rank);

// A view if the strides allow one, otherwise a copy. One size may be -1.
Tensor reshape(const Tensor& x, Shape shape);

// These return `x` itself if it is already so.
Tensor row_major(const Tensor& x);
Tensor channels_last(const Tensor& x);
Tensor to_device(const Tensor& x, Device& device);

// The same tensor, on the same host memory; but what a device derives from it, such as packed
// weights, lasts only as long as this view.
Tensor borrowed(const Tensor& x);

// Uninitialized, on `like`'s device, with `like`'s order of dimensions in memory.
Tensor empty_like(const Tensor& like, Shape shape, DType dtype);

// Writes `source`, broadcast and converted, into the view `destination`. No gradient can go back
// through this, so `source` must not be tracked.
void assign(const Tensor& destination, const Tensor& source);

// The result keeps the order of dimensions in memory of the first input.
Tensor concatenate(const Tensors& parts, int64_t axis);
// One count for each axis before and after; a negative count crops. `value` is a scalar.
Tensor pad(const Tensor& x, const std::vector<int64_t>& before, const std::vector<int64_t>& after,
           const Tensor& value);

}  // namespace wring
