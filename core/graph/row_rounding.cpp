#include "core/graph/row_rounding.h"

#include <algorithm>

#include "core/graph/index.h"
#include "core/graph/quantizer.h"

namespace wring {

bool is_row_rounding(const Node& node) {
  return node.op == kRowRoundingOp && node.domain == kWringDomain;
}

Node row_rounding_node(const std::string& name, const std::string& input, const std::string& output,
                       const RowRounding& rounding) {
  Node node{.name = name,
            .op = kRowRoundingOp,
            .inputs = {input},
            .outputs = {output},
            .attributes = {{"bits", rounding.bits},
                           {"threshold", rounding.threshold},
                           {"scale", rounding.scale},
                           {"row_rank", rounding.row_rank},
                           {"is_external", static_cast<int64_t>(rounding.is_external)}},
            .domain = kWringDomain};
  if (!rounding.dictionary.empty()) node.attributes["dictionary"] = rounding.dictionary;
  return node;
}

RowRounding row_rounding_of(const Node& node) {
  RowRounding rounding{.bits = node.integer("bits", 8),
                       .threshold = node.real("threshold", RowRounding::kNoThreshold),
                       .scale = node.real("scale", 0),
                       .row_rank = node.integer("row_rank", 1),
                       .is_external = node.integer("is_external", 0) != 0};
  if (node.attributes.contains("dictionary")) {
    rounding.dictionary = std::get<std::vector<float>>(node.attributes.at("dictionary"));
  }
  return rounding;
}

bool reads_rounded_table(const Node& node, const GraphIndex& index) {
  return std::ranges::any_of(node.inputs, [&](const std::string& operand) {
    const Node* source = index.producer(operand);
    while (source != nullptr && (source->op == "Transpose" || source->op == "Cast")) {
      source = index.producer(source->input(0));
    }
    return source != nullptr && is_row_rounding(*source) &&
           index.constant(source->input(0)) != nullptr;
  });
}

}  // namespace wring
