#pragma once

#include <optional>
#include <string>

#include "core/graph/index.h"
#include "core/graph/packed/packed_format.h"

// In a graph, packed weights are a constant of bytes, a row for each output. A node in wring's own
// domain makes floats of it, or of the rows that were looked up in it.
namespace wring {

inline constexpr const char* kUnpackOp = "Unpack";

bool is_unpacking(const Node& node);
// The node has its output's name.
Node unpack_node(const std::string& bytes, const std::string& output, const PackedFormat& format);
const PackedFormat& format_unpacked_by(const Node& node);

struct PackedMatrix {
  const PackedFormat* format;
  Tensor bytes;

  Shape shape() const { return {bytes.dim(0), format->columns_in(bytes.dim(1))}; }
  // Whether it only stands in, with one zero for all its bytes.
  bool is_placeholder() const { return bytes.strides().back() == 0; }
};

// Whether it is a Transpose that swaps a matrix's axes. A MatMul reads packed weights through one.
bool turns_matrix(const Node& node);

// Absent unless the product's weights, or the Gather's table, are packed.
std::optional<PackedMatrix> packed_weights(const Node& layer, const GraphIndex& index);

// By constant: the formats of those that are packed.
std::map<std::string, const PackedFormat*> packed_constants(const Graph& graph);

}  // namespace wring
