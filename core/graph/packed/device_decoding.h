#pragma once

#include "core/graph/packed/packed_format.h"

namespace wring {

// The float32 weights of uint8 [rows, row bytes], as weights_of() gives them, but computed where
// the bytes are.
Tensor decode_on_device(const PackedFormat& format, const Tensor& rows);

}  // namespace wring
