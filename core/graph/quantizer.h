#pragma once

#include <optional>
#include <string>

#include "core/graph/graph.h"
#include "core/graph/number_format.h"

namespace wring {

// What may become of a grid once it has been chosen.
enum class Ranging : uint8_t {
  kAsymmetric,  // training may move the scale and the zero point
  kSymmetric,   // training may move only the scale
  kFixed,       // the user gave it
  kDynamic,     // uint8, fitted to each input as the model runs; the constants mean nothing
};

// A number format's grids, laid over a tensor, whatever the target. Between steps a quantizer is a
// node in wring's own domain, which reads x, the scale and the zero point, so that weights stay
// float and training can reach all three. Only writing turns it into a target's operators.
// Quantizers that must keep one grid read the same constants.
struct Quantizer {
  Tensor scale;       // float32, finite and positive: a scalar, or a vector along `axis`
  Tensor zero_point;  // float32 holding whole numbers, shaped as `scale`
  IntegerRange codes{};
  int64_t axis = 0;  // for NVFP4, which has one scale, that of its blocks
  Ranging ranging = Ranging::kSymmetric;
  // If not 0, this many neighbours along `axis` share a scale, which is shaped as x on other axes.
  int64_t block = 0;
  bool is_weight_only = false;  // of the weights of layers that compute in floats
  std::string format;           // a row of number_formats(); "" for plain integers
};

inline constexpr const char* kWringDomain = "wring";
// Attributes: lowest, highest, axis, ranging, block_size, weight_only, format.
inline constexpr const char* kQuantizerOp = "Quantizer";

NumberFormat format_of(const Quantizer& quantizer);

// A scale or zero point as float32 that broadcasts to `x`: one in all, one for each entry along
// `axis`, or one for each `block` of those. Throws InputError if its shape is none of these.
Tensor spread_over(const Tensor& x, const Tensor& parameter, int64_t axis, int64_t block);

// The codes that `x` becomes; and the values that they stand for.
Tensor quantized_codes(const Tensor& x, const Quantizer& quantizer);
Tensor quantized_values(const Tensor& x, const Quantizer& quantizer);

class GraphIndex;
class NameMaker;

bool is_quantizer(const Node& node);
Ranging ranging_of(const Node& quantizer);

// Appends a node that quantizes `input` into `output`, with its constants. Call sort_nodes after.
void add_quantizer(Graph& graph, NameMaker& names, const std::string& input,
                   const std::string& output, const Quantizer& quantizer);

// The quantizer that produces `tensor`, if one does.
std::optional<Quantizer> find_quantizer(const GraphIndex& index, const std::string& tensor);

}  // namespace wring
