#pragma once

#include "quant/lower/rewriting.h"

namespace wring {

// Puts operators in place of a quantizer to fp8 or NVFP4, in the forms that TensorRT documents.
void write_small_floats(Node& quantizer, const GraphIndex& before, Writer& writer,
                        const Target& target);

}  // namespace wring
