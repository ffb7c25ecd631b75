#include "quant/round/small_inputs.h"

#include <algorithm>
#include <set>
#include <vector>

#include "core/graph/layer.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"

namespace wring {
namespace {

bool widens_range(const Node& node) {
  static const std::set<std::string> kOperators{"DFT", "Exp", "Pow", "ReduceL2", "ReduceSumSquare",
                                                "STFT"};
  return kOperators.contains(node.op) || (node.op == "Mul" && node.input(0) == node.input(1));
}

// Exporters write a norm as a division by what they computed, or a product with its reciprocal.
bool divides_by_values(const Node* node, const GraphIndex& index) {
  return node != nullptr && (node->op == "Reciprocal" ||
                             (node->op == "Div" && index.constant(node->input(1)) == nullptr));
}

bool sets_range(const Node& node, const GraphIndex& index) {
  static const std::set<std::string> kOperators{"GRU",   "LSTM",    "Log",  "LogSoftmax", "RNN",
                                                "Shape", "Sigmoid", "Size", "Softmax",    "Tanh"};
  const auto is_reciprocal = [&](const std::string& input) {
    return divides_by_values(index.producer(input), index);
  };
  return is_product(node) || kOperators.contains(node.op) || node.op.ends_with("Normalization") ||
         node.op.ends_with("Attention") || node.op.starts_with("MatMul") ||
         divides_by_values(&node, index) ||
         (node.op == "Mul" && std::ranges::any_of(node.inputs, is_reciprocal));
}

// What a tensor comes from, since the last layer, norm or squashing function.
enum class RangeSource : uint8_t { kTamed, kModelInput, kWidened };

RangeSource find_range_source(const std::string& tensor, const GraphIndex& index) {
  RangeSource origin = RangeSource::kTamed;
  std::set<std::string> seen{""};
  std::vector<std::string> pending{tensor};
  while (!pending.empty()) {
    const std::string name = std::move(pending.back());
    pending.pop_back();
    if (!seen.insert(name).second || index.constant(name) != nullptr) continue;
    const Node* node = index.producer(name);
    if (node == nullptr) origin = RangeSource::kModelInput;
    if (node == nullptr || sets_range(*node, index)) continue;
    if (widens_range(*node)) return RangeSource::kWidened;
    // The others are indices, shapes or scales.
    const bool reads_first_alone = only_moves_values(*node) || node->op.starts_with("Gather") ||
                                   node->op.starts_with("Dequantize");
    pending.insert(pending.end(), node->inputs.begin(),
                   reads_first_alone ? node->inputs.begin() + 1 : node->inputs.end());
  }
  return origin;
}

// Through nodes that only move, bound or offset it.
bool reaches_logarithm(const std::string& tensor, const GraphIndex& index) {
  return std::ranges::any_of(index.uses(tensor), [&](const GraphIndex::Use& use) {
    static const std::set<std::string> kWithConstant{"Add", "Div", "Max", "Mul", "Pow"};
    const Node& node = *use.node;
    const bool passes_on = only_moves_values(node) || is_clamp(node) || node.op == "Abs" ||
                           node.op == "Cast" || node.op == "Sqrt" ||
                           (kWithConstant.contains(node.op) &&
                            index.constant(node.input(use.input == 0 ? 1 : 0)) != nullptr);
    return node.op == "Log" || (passes_on && reaches_logarithm(node.outputs[0], index));
  });
}

// An input with tiny weights may be huge, and would then set the step for its neighbours.
bool all_but_ignores_an_input(const WeightOnlyLayer& layer) {
  constexpr double kLeastShareOfEnergy = 0.01;
  const Tensor weights = cast(layer.weight, DType::kFloat32);
  const Tensor squares = weights * weights;
  const int64_t inputs = input_axis(layer.node);
  const Tensor of_outputs = reduce(ReduceOp::kSum, squares, {inputs}) + 1e-30;
  const Tensor of_inputs = reduce(ReduceOp::kSum, squares / of_outputs, axes_but(squares, inputs));
  const auto over_inputs = [&](ReduceOp op) {
    return reduce(op, of_inputs, all_axes(of_inputs)).item<double>();
  };
  return over_inputs(ReduceOp::kMin) * static_cast<double>(of_inputs.size()) <
         kLeastShareOfEnergy * over_inputs(ReduceOp::kSum);
}

}  // namespace

bool may_need_small_inputs(const WeightOnlyLayer& layer, const GraphIndex& index) {
  const RangeSource origin = find_range_source(layer.node.inputs[0], index);
  return origin == RangeSource::kWidened || reaches_logarithm(layer.node.outputs[0], index) ||
         (origin == RangeSource::kModelInput && all_but_ignores_an_input(layer));
}

}  // namespace wring
