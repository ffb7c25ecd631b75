#include "quant/layer.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/graph/quantizer.h"
#include "core/graph/row_rounding.h"
#include "core/tensor/math.h"

namespace wring {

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
  return source != nullptr && is_quantizer(*source);
}

bool has_unquantizable_weights(const Node& node, const GraphIndex& index) {
  static const std::set<std::string> kOps{"Attention", "DeformConv", "Einsum",
                                          "GRU",       "LSTM",       "RNN"};
  const Tensor* table = node.op == "Gather" ? index.constant(node.input(0)) : nullptr;
  const Node* reader = table != nullptr ? index.sole_consumer(node.outputs[0]) : nullptr;
  return kOps.contains(node.op) ||
         (table != nullptr && table->rank() == 2 && is_floating(table->dtype()) &&
          (reader == nullptr || !is_row_rounding(*reader)));
}

bool is_finite(const Tensor& x) {
  return std::isfinite(reduce(ReduceOp::kMin, x, all_axes(x)).item<double>()) &&
         std::isfinite(reduce(ReduceOp::kMax, x, all_axes(x)).item<double>());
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
