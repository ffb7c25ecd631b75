#include "quant/layer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "core/graph/quantizer.h"
#include "core/graph/row_rounding.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// The axis of an Einsum's operand with the last label that no other operand has.
int64_t own_einsum_axis(const Node& node, size_t input) {
  std::string equation = node.text("equation", "");
  std::erase(equation, ' ');
  const std::string operands = equation.substr(0, equation.find("->"));
  size_t start = 0;
  for (size_t skipped = 0; skipped < input; ++skipped) start = operands.find(',', start) + 1;
  const std::string term = operands.substr(start, operands.find(',', start) - start);
  for (int64_t axis = -1; axis >= -std::ssize(term); --axis) {
    if (std::ranges::count(operands, term.end()[axis]) == 1) return axis;
  }
  return 0;
}

}  // namespace

const std::vector<std::string>& layer_ops() {
  static const std::vector<std::string> kOps{"Conv", "DepthwiseConv", "ConvTranspose", "Gemm",
                                             "MatMul"};
  return kOps;
}

bool is_clamp(const Node& node) { return node.op == "Relu" || node.op == "Clip"; }

bool only_moves_values(const Node& node) {
  static const std::set<std::string> kOps{"Flatten", "MaxPool", "Reshape",   "Slice",
                                          "Split",   "Squeeze", "Transpose", "Unsqueeze"};
  return kOps.contains(node.op) ||
         (node.op == "Resize" && node.text("mode", "nearest") == "nearest");
}

bool comes_from_quantizer(const std::string& tensor, const GraphIndex& index) {
  const Node* source = index.producer(tensor);
  while (source != nullptr && only_moves_values(*source))
    source = index.producer(source->inputs[0]);
  return source != nullptr && (is_quantizer(*source) || source->op == "DequantizeLinear");
}

bool has_unquantizable_weights(const Node& node, const GraphIndex& index) {
  static const std::set<std::string> kOps{"Attention", "DeformConv", "Einsum",
                                          "GRU",       "LSTM",       "RNN"};
  const Tensor* table = node.op == "Gather" ? index.constant(node.input(0)) : nullptr;
  const Node* reader = table != nullptr ? index.sole_consumer(node.outputs[0]) : nullptr;
  return kOps.contains(node.op) ||
         (table != nullptr && table->rank() >= 2 && is_floating(table->dtype()) &&
          (reader == nullptr || !is_row_rounding(*reader)));
}

bool has_dequantized_weights(const Node& product, const GraphIndex& index) {
  return std::ranges::any_of(std::span(product.inputs).first(2), [&](std::string tensor) {
    bool is_dequantized = false;
    for (const Node* source = index.producer(tensor); source != nullptr;
         source = index.producer(tensor)) {
      is_dequantized |= source->op == "DequantizeLinear";
      if (!source->op.ends_with("uantizeLinear") && source->op != "Cast" &&
          !only_moves_values(*source)) {
        return false;
      }
      tensor = source->inputs[0];
    }
    return is_dequantized && index.constant(tensor) != nullptr;
  });
}

bool is_looked_up(const std::string& tensor, const GraphIndex& index) {
  return std::ranges::any_of(index.uses(tensor), [](const GraphIndex::Use& use) {
    return use.input == 0 && use.node->op == "Gather";
  });
}

std::vector<WeightInput> weight_inputs_of(const Node& node) {
  if (!node.domain.empty()) return {};
  if (node.op == "MatMul") return {{1, -1}, {0, -2}};
  if (node.op == "Gemm") return {{1, output_axis(node, 1)}, {0, output_axis(node, 0)}};
  if (node.op == "Conv" || node.op == "DeformConv") return {{1, 0}};
  // With groups, the axis of its outputs holds only one group's.
  if (node.op == "ConvTranspose") return {{1, node.integer("group", 1) == 1 ? 1 : 0}};
  if (node.op == "LSTM" || node.op == "GRU" || node.op == "RNN") return {{1, 1}, {2, 1}};
  if (node.op == "Gather") return {{0, node.integer("axis", 0)}};
  std::vector<WeightInput> inputs;
  for (size_t input = 0; node.op == "Einsum" && input < node.inputs.size(); ++input) {
    inputs.push_back({input, own_einsum_axis(node, input)});
  }
  return inputs;
}

bool is_stored_weight(const Node& node) {
  const std::string format = is_quantizer(node) ? node.text("format", "") : "";
  return format == kStoredWeightFormat || format == kWideWeightFormat;
}

bool is_fusable_product(const Node& node) {
  return node.op == "MatMul" || (node.op == "Gemm" && !transposes_operand(node, 0) &&
                                 node.real("alpha", 1) == 1 && node.real("beta", 1) == 1);
}

bool is_dilated(const Node& node) {
  return std::ranges::any_of(node.integers("dilations"), [](int64_t step) { return step != 1; });
}

std::optional<Interval> clamp_bounds(const Node& node, const GraphIndex& index) {
  if (node.op != "Relu" && node.op != "Clip") return std::nullopt;
  Interval bounds = Interval::everything();
  if (node.op == "Relu") bounds.low = 0;
  for (const auto& [input, bound] : {std::pair(1, &bounds.low), std::pair(2, &bounds.high)}) {
    if (node.input(input).empty()) continue;
    const Tensor* value = index.constant(node.input(input));
    if (value == nullptr) return std::nullopt;
    *bound = value->item<double>();
  }
  return bounds;
}

}  // namespace wring
