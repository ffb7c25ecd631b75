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

// Whether a quantizer, or a DequantizeLinear of the model's own, made the tensor's values, which
// have at most been moved since.
bool comes_from_quantizer(const std::string& tensor, const GraphIndex& index);

// Whether it has weights, but is not a product: a recurrent layer, say, or a table's Gather.
bool has_unquantizable_weights(const Node& node, const GraphIndex& index);

// Whether a product's weights are integers, or are rounded, in the model's own operators.
bool has_dequantized_weights(const Node& product, const GraphIndex& index);

// Whether a Gather reads it.
bool is_looked_up(const std::string& tensor, const GraphIndex& index);

// An input that holds weights if it is constant.
struct WeightInput {
  size_t input;
  int64_t axis;  // of the result's channels, or a table's rows; a negative one counts from the end
};
std::vector<WeightInput> weight_inputs_of(const Node& node);

// Below this, the nodes that decode a weight take much of what its codes save.
inline constexpr int64_t kFewestStoredValues = 1024;
// For fewer, a float32 scale would add more than half to codes of 8 bits.
inline constexpr int64_t kFewestValuesForScale = 8;

// Whether it is the quantizer of a weight that only the file holds in 8 or 16 bits. Those, and no
// others, have these formats.
bool is_stored_weight(const Node& node);
inline constexpr const char* kStoredWeightFormat = "balanced8";
inline constexpr const char* kWideWeightFormat = "balanced16";

// Whether ONNX Runtime would make a MatMulNBits of it, were its weights alone quantized. That
// rounds its input to 8 bits, in the blocks of the weights, or in these if they have none.
bool is_fusable_product(const Node& node);
inline constexpr int64_t kUsualFusedBlock = 32;

// Whether a convolution or pool skips values between its taps.
bool is_dilated(const Node& node);

// Absent unless the node is a Relu, or a Clip with constant bounds.
std::optional<Interval> clamp_bounds(const Node& node, const GraphIndex& index);

}  // namespace wring
