#pragma once

#include <cstdint>

#include "core/graph/graph.h"

namespace wring {

// As it loads a model, ONNX Runtime 1.32 makes a MatMulNBits of every product whose weights alone
// are quantized, which changes its speed and rounds its input. The release that wring is built with
// does so only for some, of 4 bits. This makes them all, and returns their number.
int64_t fuse_as_newer_releases(Model& model);

}  // namespace wring
