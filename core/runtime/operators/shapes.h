#pragma once

#include "core/tensor/tensor.h"

namespace wring {

// Views of consecutive parts of `x`. Throws InputError unless `sizes` add up to the whole axis.
Tensors split(const Tensor& x, int64_t axis, const std::vector<int64_t>& sizes);

// The indices that Slice takes from an axis of `size`.
struct SliceRange {
  int64_t first;
  int64_t count;
};
SliceRange slice_range(int64_t start, int64_t end, int64_t step, int64_t size);

}  // namespace wring
