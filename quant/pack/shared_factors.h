#pragma once

#include "core/graph/packed/block_scheme.h"

// The factors of a scheme in which one serves many blocks. They are settled before any code is.

namespace wring {

// A float32 view, [rows, blocks], for `weights` of any floating type.
Tensor fit_shared_factors(const Tensor& weights, const BlockScheme& scheme);

// One factor, a scalar, for all of these matrices. The scheme has one for a whole matrix.
Tensor fit_common_factor(const Tensors& matrices, const BlockScheme& scheme);

}  // namespace wring
