#pragma once

#include "core/graph/graph.h"
#include "quant/lower/rewriting.h"
#include "quant/target.h"

namespace wring {

// The names of a tensor's integers, and of what they stand for.
struct Integers {
  std::string codes;
  std::string scale;
  std::string zero_point;
};

// The node keeps its name, and becomes a MatMulInteger or ConvInteger. Its sums are scaled, and
// given `bias` unless that is "", in the pattern that ONNX Runtime fuses.
void write_integer_product(Node& node, const Integers& data, const Integers& weights,
                           const std::string& bias, Writer& writer);

// Turns each quantizer that is ranged at inference time into DynamicQuantizeLinear, and the layers
// that read it into MatMulInteger or ConvInteger. Layers that read a static
// quantizer of the same tensor are left as they are.
void lower_dynamic_layers(Model& model, const Target& target);

}  // namespace wring
