#pragma once

#include "core/tensor/tensor.h"

namespace wring {

// Means over the rows x of a layer's input, and the rows y that it should give for them, as
// LayerMatrix lays them out. Float32, on the host.
struct LayerMoments {
  int64_t rows = 0;  // that were averaged; if none, or if any was not finite, 0 and no tensors
  Tensor gram;       // of x^T x: [groups, columns, columns]
  Tensor inputs;     // of x: [groups, 1, columns]
  // Undefined unless there was a reference to give y.
  Tensor cross;    // of y^T x: [groups, outputs, columns]
  Tensor outputs;  // of y: [groups, outputs, 1]
};

}  // namespace wring
