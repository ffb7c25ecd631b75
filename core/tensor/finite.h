#pragma once

#include "core/tensor/tensor.h"

namespace wring {

// Whether it has elements, and all are finite. A frozen tensor on the host is read only once.
bool is_finite(const Tensor& x);

// Spares even that reading, for one that another process has looked at.
void remember_is_finite(const Tensor& x, bool answer);

}  // namespace wring
