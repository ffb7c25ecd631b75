#pragma once

#include "core/graph/selection.h"

// Brings models that are partly quantized, or in double precision, to the form that is quantized.
namespace wring {

// Makes a fixed quantizer of each QuantizeLinear and DequantizeLinear that round an activation to
// one 8-bit grid. Layers beside it then use that grid, and writing gives the pair back.
void adopt_rounding_pairs(Model& model);

// Makes each node with float64 weights, unless it is excluded, compute in float32 between casts.
// All else keeps its precision.
void narrow_double_layers(Model& model, const Exclusions& exclusions);

}  // namespace wring
