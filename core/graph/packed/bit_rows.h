#pragma once

#include <cstdint>

#include "core/tensor/tensor.h"

// Rows of small codes, in which code i starts at bit i * bits, counting from a byte's lowest. That
// is how compressed-tensors and ONNX Runtime keep them. Matrices are uint8, on the host.

namespace wring {

// Between an even `count` of four-bit codes and bytes that hold two each, the first in the low
// half.
void join_pairs(const uint8_t* codes, int64_t count, uint8_t* bytes);
void split_pairs(const uint8_t* bytes, int64_t count, uint8_t* codes);

// Each row is filled up to a whole number of `word` bytes.
Tensor pack_bit_rows(const Tensor& codes, int bits, int64_t word = 1);

// The rows of `bytes` must hold `columns` codes, of at most 8 bits.
Tensor unpack_bit_rows(const Tensor& bytes, int bits, int64_t columns);

// The same bytes as rows of another type.
Tensor reinterpret_rows(const Tensor& matrix, DType dtype);

}  // namespace wring
