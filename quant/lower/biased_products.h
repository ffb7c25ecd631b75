#pragma once

#include "core/graph/graph.h"

namespace wring {

// In a QDQ model, writes each wide MatMul with a bias as MatMulInteger, in the one pattern whose
// bias ONNX Runtime adds inside the integer kernel. No value changes.
void fuse_product_biases(Model& model);

}  // namespace wring
