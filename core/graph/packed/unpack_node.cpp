#include "core/graph/packed/unpack_node.h"

#include "core/graph/quantizer.h"

namespace wring {

bool is_unpacking(const Node& node) { return node.op == kUnpackOp && node.domain == kWringDomain; }

Node unpack_node(const std::string& bytes, const std::string& output, const PackedFormat& format) {
  return {.name = output,
          .op = kUnpackOp,
          .inputs = {bytes},
          .outputs = {output},
          .attributes = {{"format", format.name}},
          .domain = kWringDomain};
}

const PackedFormat& format_unpacked_by(const Node& node) {
  return find_packed_format(node.text("format", ""));
}

bool turns_matrix(const Node& node) {
  if (node.op != "Transpose") return false;
  const Shape order = node.integers("perm");
  return order.empty() || order == Shape{1, 0};
}

std::optional<PackedMatrix> packed_weights(const Node& layer, const GraphIndex& index) {
  const bool is_table = layer.op == "Gather";
  const Node* unpacking =
      is_table ? index.sole_consumer(layer.outputs[0]) : index.producer(layer.input(1));
  if (!is_table && unpacking != nullptr && turns_matrix(*unpacking)) {
    unpacking = index.producer(unpacking->input(0));
  }
  if (unpacking == nullptr || !is_unpacking(*unpacking)) return std::nullopt;
  const Tensor* bytes = index.constant((is_table ? layer : *unpacking).input(0));
  if (bytes == nullptr) return std::nullopt;
  return PackedMatrix{&format_unpacked_by(*unpacking), *bytes};
}

std::map<std::string, const PackedFormat*> packed_constants(const Graph& graph) {
  std::map<std::string, std::string> tables;  // by the rows that were looked up
  std::map<std::string, const PackedFormat*> formats;
  for (const Node& node : graph.nodes) {
    if (node.op == "Gather") tables[node.outputs[0]] = node.inputs[0];
    if (!is_unpacking(node)) continue;
    const std::string& read = node.input(0);
    formats[tables.contains(read) ? tables.at(read) : read] = &format_unpacked_by(node);
  }
  return formats;
}

}  // namespace wring
