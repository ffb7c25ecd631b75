#pragma once

#include "core/tensor/tensor.h"

namespace wring {

// Float32 `x` on the grid that DynamicQuantizeLinear gives it. Gradients pass.
Tensor round_dynamically(const Tensor& x);

}  // namespace wring
