#include "quant/layer.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/graph/quantizer.h"
#include "core/graph/row_rounding.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

const Tensor* constant_behind_quantizer(const std::string& tensor, const GraphIndex& index) {
  const Node* producer = index.producer(tensor);
  return index.constant(producer != nullptr && is_quantizer(*producer) ? producer->inputs[0]
                                                                       : tensor);
}

std::optional<int64_t> channel_axis(const Node& node, const WeightedLayer& layer) {
  if (node.op == "Conv") return 0;
  // In groups, the axis holds only one group's channels.
  if (node.op == "ConvTranspose") {
    return node.integer("group", 1) == 1 ? std::optional<int64_t>(1) : std::nullopt;
  }
  if (layer.weight.rank() != 2) return std::nullopt;
  if (layer.weight_input == 0) return node.integer("transA", 0) != 0 ? 1 : 0;
  return node.integer("transB", 0) != 0 ? 0 : 1;
}

int64_t output_channels(const Node& node, const WeightedLayer& layer) {
  return node.op == "ConvTranspose" ? layer.weight.dim(1) * node.integer("group", 1)
                                    : layer.weight.dim(*layer.channel_axis);
}

}  // namespace

const std::vector<std::string>& layer_ops() {
  static const std::vector<std::string> kOps{"Conv", "DepthwiseConv", "ConvTranspose", "Gemm",
                                             "MatMul"};
  return kOps;
}

bool is_product(const Node& node) {
  return node.domain.empty() && (node.op == "Conv" || node.op == "ConvTranspose" ||
                                 node.op == "Gemm" || node.op == "MatMul");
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

std::optional<WeightedLayer> find_weights(const Node& node, const GraphIndex& index) {
  if (!is_product(node)) return std::nullopt;
  WeightedLayer layer;
  const Tensor* weight = constant_behind_quantizer(node.input(1), index);
  if (weight == nullptr && (node.op == "Gemm" || node.op == "MatMul")) {
    std::swap(layer.data_input, layer.weight_input);
    weight = constant_behind_quantizer(node.input(0), index);
  }
  if (weight == nullptr) return std::nullopt;
  layer.weight = *weight;
  layer.channel_axis = channel_axis(node, layer);
  layer.is_depthwise = node.op == "Conv" && node.integer("group", 1) > 1 && weight->dim(1) == 1;
  return layer;
}

std::optional<int64_t> data_channel_axis(const Node& node, const WeightedLayer& layer) {
  if (node.op == "ConvTranspose" || layer.weight_input != 1 || !layer.channel_axis ||
      node.integer("transA", 0) != 0) {
    return std::nullopt;
  }
  return node.op == "Conv" ? 1 : -1;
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

Tensor channel_bias(const Node& node, const WeightedLayer& layer, const GraphIndex& index) {
  if (node.op == "MatMul" || layer.weight_input != 1 || node.real("alpha", 1) != 1 ||
      node.real("beta", 1) != 1) {
    return {};
  }
  const int64_t channels = output_channels(node, layer);
  if (node.input(2).empty()) return full({channels}, 0, DType::kFloat32);
  const Tensor* bias = index.constant(node.input(2));
  const bool fits = bias != nullptr && (bias->size() == 1 || bias->size() == channels) &&
                    (bias->rank() == 0 || bias->dim(-1) == bias->size());
  return fits ? row_major(broadcast_to(reshape(*bias, {-1}), {channels})) : Tensor();
}

}  // namespace wring
