#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/graph/index.h"
#include "quant/formats/grid.h"

namespace wring {

// How a convolution or product uses its constant operand.
struct WeightedLayer {
  size_t data_input = 0;
  size_t weight_input = 1;
  Tensor weight;  // the float values, also if they are behind a quantizer
  // The weight's axis that has one entry for each output channel, if one does.
  std::optional<int64_t> channel_axis;
  bool is_depthwise = false;
};

// The names that a recipe's `ops` knows these layers by.
const std::vector<std::string>& layer_ops();

// Whether it is a Conv, ConvTranspose, Gemm or MatMul.
bool is_product(const Node& node);

// Whether each value of its outputs is a value of its first input.
bool only_moves_values(const Node& node);

bool is_clamp(const Node& node);

// Whether a quantizer made the tensor's values, which have at most been moved since.
bool comes_from_quantizer(const std::string& tensor, const GraphIndex& index);

// Whether it has weights, but is not a product: a recurrent layer, say, or a table's Gather.
bool has_unquantizable_weights(const Node& node, const GraphIndex& index);

// Whether it has elements, and all are finite.
bool is_finite(const Tensor& x);

// Whether a convolution or pool skips values between its taps.
bool is_dilated(const Node& node);

// Absent unless the node is a product with a constant operand.
std::optional<WeightedLayer> find_weights(const Node& node, const GraphIndex& index);

// The axis of the layer's data that holds its input channels: 1 or -1. Absent for the rarer forms,
// such as a ConvTranspose or weights that come first.
std::optional<int64_t> data_channel_axis(const Node& node, const WeightedLayer& layer);

// Absent unless the node is a Relu, or a Clip with constant bounds.
std::optional<Interval> clamp_bounds(const Node& node, const GraphIndex& index);

// The layer's own bias as a vector over its output channels: zeros if it has none, and undefined if
// what it has, or could have, is not such a constant.
Tensor channel_bias(const Node& node, const WeightedLayer& layer, const GraphIndex& index);

}  // namespace wring
