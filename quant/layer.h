#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/graph/layer.h"
#include "quant/formats/grid.h"

// What quantization must know of layers and of the operators around them.
namespace wring {

// The names that a recipe's `ops` knows these layers by.
const std::vector<std::string>& layer_ops();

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

// Absent unless the node is a Relu, or a Clip with constant bounds.
std::optional<Interval> clamp_bounds(const Node& node, const GraphIndex& index);

}  // namespace wring
