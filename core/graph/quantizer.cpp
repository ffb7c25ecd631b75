#include "core/graph/quantizer.h"

#include "core/base/error.h"
#include "core/graph/index.h"

namespace wring {

bool is_quantizer(const Node& node) {
  return node.op == kQuantizerOp && node.domain == kWringDomain;
}

Ranging ranging_of(const Node& quantizer) {
  return static_cast<Ranging>(quantizer.integer("ranging", 0));
}

void add_quantizer(Graph& graph, NameMaker& names, const std::string& input,
                   const std::string& output, const Quantizer& quantizer) {
  const auto add_constant = [&](const char* suffix, const Tensor& value) {
    std::string name = names.make(input + suffix);
    value.freeze();
    graph.constants[name] = value;
    return name;
  };
  graph.nodes.push_back({
      .name = names.make(input + "_quantizer"),
      .op = kQuantizerOp,
      .inputs = {input, add_constant("_scale", quantizer.scale),
                 add_constant("_zero_point", quantizer.zero_point)},
      .outputs = {output},
      .attributes = {{"lowest", quantizer.codes.lowest},
                     {"highest", quantizer.codes.highest},
                     {"axis", quantizer.axis},
                     {"ranging", static_cast<int64_t>(quantizer.ranging)},
                     {"block_size", quantizer.block},
                     {"weight_only", int64_t{quantizer.is_weight_only}}},
      .domain = kWringDomain,
  });
}

std::optional<Quantizer> find_quantizer(const GraphIndex& index, const std::string& tensor) {
  const Node* node = index.producer(tensor);
  if (node == nullptr || !is_quantizer(*node)) return std::nullopt;
  const Tensor* scale = index.constant(node->input(1));
  const Tensor* zero_point = index.constant(node->input(2));
  if (scale == nullptr || zero_point == nullptr) {
    throw InputError("quantizer '{}' needs a constant scale and zero point", node->name);
  }
  return Quantizer{.scale = *scale,
                   .zero_point = *zero_point,
                   .codes = {node->integer("lowest", 0), node->integer("highest", 0)},
                   .axis = node->integer("axis", 0),
                   .ranging = ranging_of(*node),
                   .block = node->integer("block_size", 0),
                   .is_weight_only = node->integer("weight_only", 0) != 0};
}

}  // namespace wring
