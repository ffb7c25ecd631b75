#pragma once

#include "core/tensor/tensor.h"

namespace wring {

// Float32 `x` on the grid that DynamicQuantizeLinear gives it. Gradients pass.
Tensor round_dynamically(const Tensor& x);

// As cast(), but that a value too large for an 8-bit float becomes NaN unless it `saturates`.
Tensor narrowed(Tensor x, DType dtype, bool saturates);

}  // namespace wring
