#pragma once

#include "core/runtime/operator.h"

// ONNX Runtime's fused operators. Each is defined once, in simpler operators, and has its kernels,
// gradient, padding and cost from those. A node that asks for what its definition lacks stays as it
// is, and so cannot run.
namespace wring {

// Puts the definitions in place of all such nodes. The result is for wring's own use: it may hold
// operators that its opset lacks.
void expand_fused_nodes(Model& model);

// Takes apart only the nodes that hide a layer or a table, so that steps find those as in any other
// model. The layer keeps the node's name, and the rest of attention and of a norm stays fused.
void expose_fused_layers(Model& model);

// Reads the node's attributes as its definition does; false if it has none. Throws InputError for
// what the definition lacks.
bool read_fused_node(NodeReader& node);

}  // namespace wring
