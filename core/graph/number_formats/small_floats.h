#pragma once

#include <cstdint>

#include "core/graph/number_format.h"

namespace wring {

inline constexpr const char* kFp8 = "fp8";
inline constexpr const char* kNvfp4 = "nvfp4";
inline constexpr int64_t kNvfp4Block = 16;

// Float32 `x`, rounded to the nearest values of an integer type or a small float. It saturates.
Tensor nearest_of(DType element, Tensor x);

// In NVFP4 a value is a 4-bit float, times its block's 8-bit float, times the tensor's scale.
struct Nvfp4Codes {
  Tensor elements;
  Tensor block_scales;  // shaped as those, but along the axis
};

// Both are float32, for float32 `x` that has been divided by the tensor's scale. Throws InputError
// unless the axis is a whole number of blocks.
Nvfp4Codes nvfp4_codes(const Tensor& x, int64_t axis);

NumberFormat fp8_format();

// Its one grid is the tensor's, and a code is an element times its block's scale. Those scales
// follow from the values, so no solver may round part of a block, and the codes are not packed.
NumberFormat nvfp4_format();

}  // namespace wring
