#include "quant/bias_correction.h"

#include <cmath>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/weights.h"

namespace wring {

std::optional<BiasCorrection> BiasCorrection::find(const Node& node, const WeightedLayer& layer,
                                                   const GraphIndex& index) {
  if (node.op == "ConvTranspose" || layer.weight_input != 1 || !layer.channel_axis ||
      node.integer("transA", 0) != 0) {
    return std::nullopt;
  }
  BiasCorrection correction;
  correction.node_ = &node;
  correction.layer_ = layer;
  correction.channel_axis_ = node.op == "Conv" ? 1 : -1;
  correction.reader_ = &node;
  correction.bias_ = channel_bias(node, layer, index);

  const Node* next = index.sole_consumer(node.outputs[0]);
  if (node.op == "MatMul" && next != nullptr && next->op == "Add") {
    correction.reader_ = next;
    correction.reader_input_ = next->inputs[0] == node.outputs[0] ? 1 : 0;
    const Tensor* addend = index.constant(next->inputs[correction.reader_input_]);
    if (addend != nullptr && addend->shape() == Shape{layer.weight.dim(1)}) {
      correction.bias_ = *addend;
    }
  }
  return correction.bias_.defined() ? std::optional(correction) : std::nullopt;
}

Tensor BiasCorrection::correct(const Quantizer& weights, const TensorStats& input) const {
  if (input.values_per_channel == 0) return {};
  std::vector<float> means;
  for (const ExactSum& sum : input.channel_sums) {
    means.push_back(
        static_cast<float>(sum.value() / static_cast<double>(input.values_per_channel)));
    if (!std::isfinite(means.back())) return {};
  }

  // As [groups, output channels of a group, input channels of a group].
  const int64_t groups = node_->integer("group", 1);
  const int64_t inputs = std::ssize(means) / groups;
  Tensor errors = quantized_values(layer_.weight, weights) - layer_.weight;
  errors = swap_axes(errors, 0, *layer_.channel_axis);
  std::vector<int64_t> kernel_axes = all_axes(errors);
  kernel_axes.erase(kernel_axes.begin(), kernel_axes.begin() + 2);
  errors = reshape(reduce(ReduceOp::kSum, errors, kernel_axes, false), {groups, -1, inputs});

  const Tensor shifts =
      reduce(ReduceOp::kSum, std::move(errors) * Tensor::of({groups, 1, inputs}, means), {2});
  return bias_ - reshape(shifts, {-1});
}

}  // namespace wring
