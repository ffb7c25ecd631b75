#pragma once

#include "core/runtime/operator.h"

namespace wring {

// The operator that runs `node`, or null if wring has no kernel for it.
const Operator* find_operator(const Node& node);

// Whether gradients go back through `node`. If not, and backward() needs them to, it throws an
// InputError that names the node; results that are bool, or depend only on shapes, are constants.
// Inputs that are settings, such as Resize's scales and RoiAlign's boxes, are constants too.
bool has_gradient(const Node& node);

// Every operator that find_operator knows.
std::vector<std::string> operator_names();

// The tables, one for each file in operators/. A new one also needs a line in registry.cpp.

// Shapes, layout and quantization.
OperatorTable shape_operators();
OperatorTable assembly_operators();
OperatorTable quantization_operators();

// Arithmetic, reductions and indexing.
OperatorTable elementwise_operators();
OperatorTable reduction_operators();
OperatorTable indexing_operators();
OperatorTable selection_operators();
OperatorTable random_operators();

// Layers.
OperatorTable product_operators();
OperatorTable integer_product_operators();
OperatorTable pooling_operators();
OperatorTable normalization_operators();
OperatorTable resize_operators();
OperatorTable sampling_operators();
OperatorTable einsum_operators();
OperatorTable recurrent_operators();
OperatorTable signal_operators();
OperatorTable attention_operators();
OperatorTable decoder_operators();

}  // namespace wring
