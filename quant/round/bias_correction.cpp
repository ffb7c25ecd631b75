#include "quant/round/bias_correction.h"

#include <cmath>

#include "core/files/onnx.h"
#include "core/runtime/operators/window.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Scales each tap of a filter by how often it reads the input rather than padding, which on a small
// feature map may be never.
Tensor discount_padding(Tensor filters, const Node& conv, const TensorStats& input) {
  const Shape kernel = spatial_sizes(filters.shape());
  Shape typical_input{1, 1};
  for (const int64_t sum : std::span(input.extent_sums).last(kernel.size())) {
    typical_input.push_back(sum / input.values_per_channel);
  }
  NodeReader reader(conv, kOldestOpset);
  const Window window = WindowAttributes(reader).window_over(typical_input, kernel);
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const int64_t size = typical_input[axis + 2];
    const int64_t last_start =
        size - 1 + window.pads_after[axis] - (kernel[axis] - 1) * window.dilations[axis];
    std::vector<float> reads(kernel[axis]);
    int64_t places = 0;
    for (int64_t start = -window.pads_before[axis]; start <= last_start;
         start += window.strides[axis], ++places) {
      for (int64_t tap = 0; tap < kernel[axis]; ++tap) {
        const int64_t position = start + tap * window.dilations[axis];
        reads[tap] += position >= 0 && position < size ? 1 : 0;
      }
    }
    const Tensor shares = Tensor::of(reads) * (1.0 / static_cast<double>(places));
    filters = filters * along_axis(shares, static_cast<int64_t>(axis) + 2, filters.rank());
  }
  return filters;
}

// The input of `reader` that it adds to `product` before anything else, if it has one.
std::optional<size_t> bias_input_of(const Node* reader, const std::string& product) {
  if (reader == nullptr) return std::nullopt;
  if (reader->op == "Add") return reader->inputs[0] == product ? 1 : 0;
  if (reader->op == "BiasGelu" || reader->op == "FastGelu") return 1;
  if (reader->op == "SkipLayerNormalization") return 4;
  return std::nullopt;
}

}  // namespace

std::optional<BiasCorrection> BiasCorrection::find(const Layer& layer, const GraphIndex& index) {
  if (!layer.data_axis()) return std::nullopt;
  const Node& node = *layer.node;
  BiasCorrection correction;
  correction.layer_ = layer;
  correction.reader_ = &node;
  correction.bias_ = layer.bias(index);

  const Node* next = index.sole_consumer(node.outputs[0]);
  if (const auto input =
          node.op == "MatMul" ? bias_input_of(next, node.outputs[0]) : std::nullopt) {
    correction.reader_ = next;
    correction.reader_input_ = *input;
    const Tensor* addend = index.constant(next->input(correction.reader_input_));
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
  const int64_t groups = layer_.node->integer("group", 1);
  const int64_t inputs = std::ssize(means) / groups;
  Tensor errors = quantized_values(layer_.weight, weights) - layer_.weight;
  if (layer_.node->op == "Conv") errors = discount_padding(std::move(errors), *layer_.node, input);
  errors = swap_axes(errors, 0, *layer_.channel_axis());
  std::vector<int64_t> kernel_axes = all_axes(errors);
  kernel_axes.erase(kernel_axes.begin(), kernel_axes.begin() + 2);
  errors = reshape(reduce(ReduceOp::kSum, errors, kernel_axes, false), {groups, -1, inputs});

  const Tensor shifts =
      reduce(ReduceOp::kSum, std::move(errors) * Tensor::of({groups, 1, inputs}, means), {2});
  return bias_ - reshape(shifts, {-1});
}

}  // namespace wring
