#pragma once

#include "core/runtime/preparation.h"

// For plans that keep no copy of a weight: what would decode one once, as the plan is made, runs
// just before each layer instead.
namespace wring {

// Whether copies of a constant are worth not keeping.
bool is_large_weight(const Tensor& constant);

// Folds as evaluate_constants does, but leaves the main graph's nodes that dequantize or widen a
// large weight, and moves them, with what follows from them alone, to just before their first
// reader. Returns their outputs.
NameSet evaluate_all_but_weights(Model& model, FoldingRules rules);

}  // namespace wring
