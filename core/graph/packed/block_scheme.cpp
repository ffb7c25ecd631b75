#include "core/graph/packed/block_scheme.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/graph/packed/codebook.h"
#include "core/tensor/convert.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int64_t kShortestGroup = 16;

// Codes that count the levels need no table, and a fixed length lets the loop be vectorized.
void fill_evenly(const uint8_t* __restrict codes, float lowest, float scale, float offset,
                 float* __restrict weights) {
  for (int at = 0; at < kShortestGroup; ++at) {
    weights[at] = scale * (static_cast<float>(codes[at]) + lowest) + offset;
  }
}

}  // namespace

float storable_factor(FactorType type, float factor) {
  if (type == FactorType::kPowerOfTwo) {
    // Half a step of the exponent is added, and the fraction dropped.
    const auto bits = std::bit_cast<uint32_t>(std::clamp(std::abs(factor), 0x1p-126F, 0x1p120F));
    return std::bit_cast<float>((bits + 0x400000U) & 0x7F800000U);
  }
  constexpr float kLargestHalf = 65504;
  if (type == FactorType::kEitherHalf) {
    constexpr float kLargestOfBoth = 65280;
    factor = scalar::BFloat16::from(std::clamp(factor, -kLargestOfBoth, kLargestOfBoth)).value();
  }
  return scalar::Float16::from(std::clamp(factor, -kLargestHalf, kLargestHalf)).value();
}

int BlockScheme::code_bits() const {
  if (codebook != nullptr) return static_cast<int>(std::lround(codebook->bits_per_weight()));
  return static_cast<int>(std::bit_width(levels.size() - 1));
}

int64_t BlockScheme::columns_of_scale() const {
  if (!shared || has_multiples()) return block;
  return shared->columns == FactorSpan::kAll ? 0 : shared->columns;
}

BlockCodes BlockCodes::of_size(const BlockScheme& scheme, int64_t rows, int64_t columns) {
  const auto filled = [&](int64_t share, double value) {
    return full({rows, columns / share}, value, DType::kFloat32);
  };
  return {.multiples = filled(scheme.group, 1),
          .factors = filled(scheme.block, 0),
          .offset_multiples = filled(scheme.group, scheme.has_offsets() ? 1 : 0),
          .offset_factors = filled(scheme.block, 0)};
}

Tensor weights_of(const BlockScheme& scheme, const BlockCodes& coded) {
  Tensor weights = Tensor::empty(coded.codes.shape(), DType::kFloat32);
  float* out = weights.mutable_values<float>().data();
  const uint8_t* code = coded.codes.values<uint8_t>().data();
  const float* levels = scheme.levels.data();
  const auto multiples = coded.multiples.values<float>();
  const auto factors = coded.factors.values<float>();
  const auto offset_multiples = coded.offset_multiples.values<float>();
  const auto offset_factors =
      scheme.has_zero_points ? factors : coded.offset_factors.values<float>();
  const auto sign = static_cast<float>(scheme.offset_sign);
  const int64_t length = scheme.group;
  const size_t groups = scheme.block / length;
  const auto leaves_gap = [](float level, float next) { return next != level + 1; };
  const bool is_even = length % kShortestGroup == 0 &&
                       std::ranges::adjacent_find(scheme.levels, leaves_gap) == scheme.levels.end();
  for (size_t block = 0; block < factors.size(); ++block) {
    for (size_t group = block * groups; group < (block + 1) * groups; ++group) {
      const float scale = factors[block] * multiples[group];
      const float offset = sign * offset_factors[block] * offset_multiples[group];
      for (int64_t at = 0; is_even && at < length; at += kShortestGroup) {
        fill_evenly(code + at, levels[0], scale, offset, out + at);
      }
      for (int64_t at = 0; !is_even && at < length; ++at)
        out[at] = scale * levels[code[at]] + offset;
      code += length;
      out += length;
    }
  }
  return weights;
}

}  // namespace wring
