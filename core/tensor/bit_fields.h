#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "core/tensor/scalar_math.h"
#include "core/tensor/tensor.h"

// Reads numbers whose bits are scattered over a block of bytes, on the device that holds those.
namespace wring {

// Some bits of one byte of a block, which are bits of a code.
struct alignas(4) BitField {
  uint16_t byte = 0;
  uint8_t mask = 0;  // within the byte
  int8_t shift = 0;  // to the left, or if negative to the right
};

// A code of up to eight bits. The fields that it does not need have no mask.
struct ScatteredCode {
  static constexpr int kMostFields = 3;

  WRING_HOST_DEVICE int read(const uint8_t* block) const {
    int code = 0;
    for (const BitField& field : fields) {
      code |= (block[field.byte] & field.mask) << (8 + field.shift) >> 8;
    }
    return code;
  }

  BitField fields[kMostFields];
};

using CodeValues = std::array<float, 256>;

// Float32 [blocks, codes]: the value of each code in each row of the uint8 `blocks`.
Tensor look_up_codes(const Tensor& blocks, const std::vector<ScatteredCode>& codes,
                     const CodeValues& values);

// The same, as a kernel sees it: an index is that of one value.
struct LookUpJob {
  template <typename Locate>
  static LookUpJob of(const Tensor& blocks, const Tensor& codes, const Tensor& values,
                      const Tensor& output, const Locate& locate) {
    return {.blocks = static_cast<const uint8_t*>(std::invoke(locate, blocks)),
            .block_bytes = blocks.dim(1),
            .codes = static_cast<const ScatteredCode*>(std::invoke(locate, codes)),
            .count = codes.dim(0),
            .values = static_cast<const float*>(std::invoke(locate, values)),
            .output = static_cast<float*>(std::invoke(locate, output))};
  }

  WRING_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t block = index / count;
    output[index] = values[codes[index - block * count].read(blocks + block * block_bytes)];
  }

  const uint8_t* blocks;
  int64_t block_bytes;
  const ScatteredCode* codes;
  int64_t count;
  const float* values;
  float* output;
};

}  // namespace wring
