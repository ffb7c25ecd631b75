#pragma once

#include "core/graph/graph.h"

namespace wring {

// A MatMulInteger whose sums are cast and multiplied by both operands' scales becomes a MatMul of
// the dequantized operands, under the same name. That runs as a QDQ layer does, several times
// faster than exact integers. The old nodes stay, for any other reader.
void dequantize_scaled_products(Model& model);

}  // namespace wring
