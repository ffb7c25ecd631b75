#pragma once

#include <map>
#include <string>

#include "core/graph/packed/unpack_node.h"

// Between float and packed weights, in a model's main graph.
namespace wring {

// The constant that a product has as its weights, or a Gather as its table, if it is at most
// widened, unpacked and transposed on the way; otherwise "".
std::string weight_constant(const Node& layer, const GraphIndex& index);

// A view of that constant, which is a matrix, with a row for each output or entry.
Tensor weight_rows(const Node& layer, const GraphIndex& index);

// Such rows as the product takes its second operand.
Tensor as_read_by(const Node& product, const Tensor& rows);

// Makes each layer, by its name, read these weights. A layer is a product, or a Gather of rows.
// Layers that shared a constant, and are given the same bytes, still do. A constant keeps its name
// if no other layer reads it.
void set_packed_weights(Model& model, const std::map<std::string, PackedMatrix>& layers);

// Makes packed weights float32, in the temporary folder; but not those of the formats `kept`.
void unpack_to_floats(Model& model, const std::vector<std::string>& kept);

}  // namespace wring
