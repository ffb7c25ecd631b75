#pragma once

#include <string>

#include "core/graph/graph.h"
#include "quant/target.h"

namespace wring {

// Turns every quantizer into QuantizeLinear and DequantizeLinear, in the form that `target` wants,
// and makes the integer weights and biases. Biases are derived here, from the final scales, so no
// earlier change can leave them out of step.
void lower_to_qdq(Model& model, const Target& target);

// Whether only a quantized model has such a node.
bool is_quantized_operator(const Node& node);

// The type of an operator in the model that only a quantized model has, or "" if there is none.
std::string find_quantized_operator(const Model& model);

}  // namespace wring
