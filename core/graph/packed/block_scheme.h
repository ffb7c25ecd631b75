#pragma once

#include <optional>
#include <vector>

#include "core/tensor/rounding/strip_job.h"

// The arithmetic of weights that are stored in blocks along their rows, whatever the bytes.
namespace wring {

class Codebook;

// The nearest finite factor that can be stored.
float storable_factor(FactorType type, float factor);

// The part of a matrix that has one factor. Each of its blocks holds a copy.
struct FactorSpan {
  static constexpr int64_t kAll = int64_t{1} << 40U;
  int64_t rows;
  int64_t columns;

  bool operator==(const FactorSpan&) const = default;
};

// A weight is `scale * levels[code] + offset`, where a group of neighbours shares the scale and the
// offset. Each of those is a float of the whole block, its factor, times a small integer of the
// group, its multiple.
struct BlockScheme {
  std::vector<float> levels;  // by code
  int64_t group = 32;
  int64_t block = 32;
  FactorType factor_type = FactorType::kFloat16;
  IntegerRange multiples{1, 1};
  int offset_sign = 0;        // by which an offset is multiplied too; 0 if there are none
  bool shuns_lowest = false;  // no weight is given the lowest level, which kernels may not negate
  int multiple_step = 1;      // between the multiples that can be stored
  // If set, neighbours may have only its combinations of codes, so no code can change by itself.
  const Codebook* codebook = nullptr;

  std::optional<FactorSpan> shared;  // if a factor serves more than a block
  bool has_float_multiples = false;  // they are 8-bit floats, and `multiples` bounds their codes
  // An offset is then the block's own factor times a zero point, which is among `offset_multiples`.
  bool has_zero_points = false;
  // For a scheme of plain codes: the type of which `levels` are the values, from the least if it
  // is an integer.
  std::optional<DType> element;

  int code_bits() const;  // for each weight; with a codebook, to the nearest
  bool has_offsets() const { return offset_sign != 0; }
  bool has_offset_factors() const { return has_offsets() && !has_zero_points; }
  bool has_multiples() const { return multiples.lowest < multiples.highest; }
  // The columns that have one scale; 0 for a whole row.
  int64_t columns_of_scale() const;
};

// A matrix in a scheme. Row-major, on the host.
struct BlockCodes {
  Tensor codes;      // uint8 [rows, columns]
  Tensor multiples;  // float32 [rows, groups]
  Tensor factors;    // float32 [rows, blocks]
  // As those two; zeros in a scheme with no offsets.
  Tensor offset_multiples;
  Tensor offset_factors;

  // With no codes; the rest are zeros, but for multiples of 1.
  static BlockCodes of_size(const BlockScheme& scheme, int64_t rows, int64_t columns);
};

// Float32 [rows, columns].
Tensor weights_of(const BlockScheme& scheme, const BlockCodes& coded);

}  // namespace wring
