#pragma once

#include "core/graph/graph.h"

// Rewrites that keep a model's results, to rounding, and its inputs and outputs. They reach into
// sub-graphs, leave quantizers alone, and keep the names of the nodes that remain.
namespace wring {

// Replaces what depends only on constants by its value, unless that is random or far larger than
// what it is made from. A weight behind Cast, Transpose or Identity becomes a plain constant.
void fold_constants(Model& model);

// Prepares a model for calibration, and updates its types:
// - constants are folded, and Identity, inference Dropout and transposes that cancel are removed;
// - batch norms, and constant per-channel Mul and Add, are folded into the Conv, ConvTranspose or
//   Gemm before them, as is a Pad of zeros into the Conv after it;
// - Gemm's alpha and beta are folded into its constants.
void simplify(Model& model);

// Makes a float16 model compute in float32, with casts at its inputs and outputs.
void widen_to_float32(Model& model);

}  // namespace wring
