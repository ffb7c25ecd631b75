#include "core/graph/packed/bit_rows.h"

#include "core/base/arithmetic.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// A loop of a fixed length is vectorized.
void in_runs_of_pairs(int64_t pairs, const auto& visit) {
  constexpr int64_t kRun = 8;
  int64_t first = 0;
  for (; first + kRun <= pairs; first += kRun) {
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int64_t at = 0; at < kRun; ++at) visit(first + at);
  }
  for (; first < pairs; ++first) visit(first);
}

}  // namespace

void join_pairs(const uint8_t* codes, int64_t count, uint8_t* bytes) {
  in_runs_of_pairs(
      count / 2, [=](int64_t at) { bytes[at] = (codes[2 * at] & 15U) | codes[2 * at + 1] << 4U; });
}

void split_pairs(const uint8_t* bytes, int64_t count, uint8_t* codes) {
  in_runs_of_pairs(count / 2, [=](int64_t at) {
    const uint8_t pair = bytes[at];
    codes[2 * at] = pair & 15U;
    codes[2 * at + 1] = pair >> 4U;
  });
}

Tensor pack_bit_rows(const Tensor& codes, int bits, int64_t word) {
  const int64_t columns = codes.dim(1);
  const int64_t length = round_up(divide_up(columns * bits, 8), word);
  Tensor dense = row_major(codes);
  if (bits == 8 && length == columns) return dense;
  Tensor packed = full({codes.dim(0), length}, 0, DType::kUInt8);
  const uint8_t* code = dense.values<uint8_t>().data();
  uint8_t* bytes = packed.mutable_values<uint8_t>().data();
  if (bits == 4 && 2 * length == columns) {
    join_pairs(code, dense.size(), bytes);
    return packed;
  }
  for (int64_t row = codes.dim(0); row-- > 0; bytes += length) {
    for (int64_t bit = 0; bit < columns * bits; bit += bits) {
      const unsigned placed = unsigned{*code++} << (bit % 8);
      bytes[bit / 8] |= placed;
      if (placed > 0xFF) bytes[bit / 8 + 1] |= placed >> 8U;
    }
  }
  return packed;
}

Tensor unpack_bit_rows(const Tensor& bytes, int bits, int64_t columns) {
  Tensor dense = row_major(bytes);
  const int64_t length = bytes.dim(1);
  if (bits == 8 && length == columns) return dense;
  Tensor codes = Tensor::empty({bytes.dim(0), columns}, DType::kUInt8);
  const uint8_t* packed = dense.values<uint8_t>().data();
  uint8_t* code = codes.mutable_values<uint8_t>().data();
  if (bits == 4 && 2 * length == columns) {
    split_pairs(packed, codes.size(), code);
    return codes;
  }
  for (int64_t row = bytes.dim(0); row-- > 0; packed += length) {
    for (int64_t bit = 0; bit < columns * bits; bit += bits) {
      const unsigned next = bit % 8 + bits > 8 ? packed[bit / 8 + 1] : 0;
      *code++ = ((packed[bit / 8] | next << 8U) >> (bit % 8)) & ((1U << bits) - 1);
    }
  }
  return codes;
}

Tensor reinterpret_rows(const Tensor& matrix, DType dtype) {
  const Tensor dense = row_major(matrix);
  const auto columns = matrix.dim(1) * size_of(matrix.dtype()) / size_of(dtype);
  return Tensor::copy_of(dense.address(), {matrix.dim(0), static_cast<int64_t>(columns)}, dtype);
}

}  // namespace wring
