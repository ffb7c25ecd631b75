#pragma once

#include "core/graph/index.h"
#include "quant/round/weight_only.h"

namespace wring {

// Whether a matrix product's small inputs may matter beside neighbours that are orders of magnitude
// larger, as far as the float graph shows: it reads a power or a spectrum; or a logarithm reads it;
// or it reads the model's inputs, and all but ignores some of them.
bool may_need_small_inputs(const WeightOnlyLayer& layer, const GraphIndex& index);

}  // namespace wring
