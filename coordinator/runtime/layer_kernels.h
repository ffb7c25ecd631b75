#pragma once

#include <vector>

#include "coordinator/runtime/account.h"
#include "core/graph/graph.h"
#include "core/onnxruntime/session.h"

namespace wring {

// Those of the runtime's `calls` that do the work of `model`'s layers.
std::vector<LayerKernel> find_layer_kernels(const std::vector<KernelCall>& calls,
                                            const Model& model);

}  // namespace wring
