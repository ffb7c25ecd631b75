#pragma once

#include "core/tensor/tensor.h"

namespace wring {

// Views of consecutive parts of `x`. Throws InputError unless `sizes` add up to the whole axis.
Tensors split(const Tensor& x, int64_t axis, const std::vector<int64_t>& sizes);

}  // namespace wring
