#include "core/graph/row_rounding.h"

#include <algorithm>

#include "core/graph/index.h"
#include "core/graph/number_formats/logarithmic.h"
#include "core/graph/quantizer.h"
#include "core/tensor/math.h"

namespace wring {

Grids TableQuantizer::grids(const Tensor& rows) const {
  if (!has_row_scales()) return {Tensor::scalar(scale), Tensor::scalar(0.0F)};
  std::vector<int64_t> axes = all_axes(rows);
  axes.erase(axes.begin(), axes.end() - std::min(row_rank, rows.rank()));
  return format.fit(rows, axes);
}

NumberFormat table_format(int64_t bits) {
  return find_number_format("balanced" + std::to_string(bits));
}

bool is_row_rounding(const Node& node) {
  return node.op == kRowRoundingOp && node.domain == kWringDomain;
}

Node row_rounding_node(const std::string& name, const std::string& input, const std::string& output,
                       const TableQuantizer& rounding) {
  Node node{.name = name,
            .op = kRowRoundingOp,
            .inputs = {input},
            .outputs = {output},
            .attributes = {{"bits", int64_t{rounding.format.bits}},
                           {"threshold", rounding.format.threshold},
                           {"scale", rounding.scale},
                           {"row_rank", rounding.row_rank},
                           {"is_external", static_cast<int64_t>(rounding.is_external)}},
            .domain = kWringDomain};
  if (rounding.has_codebook()) {
    std::vector<float> magnitudes = rounding.format.codebook;
    magnitudes.resize(magnitudes.size() / 2);
    node.attributes["dictionary"] = magnitudes;
  }
  return node;
}

TableQuantizer row_rounding_of(const Node& node) {
  const auto dictionary = node.attributes.find("dictionary");
  TableQuantizer rounding{
      .format = dictionary == node.attributes.end()
                    ? table_format(node.integer("bits", 8))
                    : logarithmic_format(std::get<std::vector<float>>(dictionary->second)),
      .scale = node.real("scale", 0),
      .row_rank = node.integer("row_rank", 1),
      .is_external = node.integer("is_external", 0) != 0};
  rounding.format.threshold = node.real("threshold", NumberFormat::kNoThreshold);
  if (rounding.scale != 0) rounding.format.block = NumberFormat::kWholeTensor;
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
