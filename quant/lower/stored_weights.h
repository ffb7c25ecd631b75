#pragma once

#include <set>
#include <string>

#include "core/graph/graph.h"

namespace wring {

// Writes each quantizer that is_stored_weight() as int8 codes behind Cast and Mul. A runtime folds
// those as it loads, where it would run a DequantizeLinear each time, or fuse that into a product
// that rounds its input. A table is looked up as codes, and an LSTM that rounds its state becomes
// DynamicQuantizeLSTM. Returns the tensors that will be folded into constants.
std::set<std::string> lower_stored_weights(Model& model);

}  // namespace wring
