#pragma once

#include "core/graph/graph.h"
#include "core/tensor/precision.h"

namespace wring {

// For runs within a PrecisionScope of `precision`. Matrices that would be widened or unpacked only
// to be rounded again are made bfloat16 at once. Those that a file holds so are read where they
// lie.
Model with_matrices_in(Precision precision, Model model);

}  // namespace wring
