#pragma once

#include "core/graph/graph.h"
#include "quant/target.h"

namespace wring {

// Turns each quantizer that is ranged at inference time into DynamicQuantizeLinear, and the layers
// that read it into MatMulInteger or ConvInteger, in the pattern that ONNX Runtime fuses.
void lower_dynamic_layers(Model& model, const Target& target);

}  // namespace wring
