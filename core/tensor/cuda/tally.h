#pragma once

#include "core/tensor/scalar_math.h"

// A histogram as a GPU keeps it. All of it starts at zero, and grows by sums and maxima of
// integers.
namespace wring::cuda {

inline constexpr int kBinCount = 1 << 16;
inline constexpr int kNoBin = -1;

// Unsigned integers that sort as the floats do. Neither that of a finite float, nor its complement,
// is zero.
WRING_HOST_DEVICE inline uint32_t to_ordered(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return bits >> 31U != 0 ? ~bits : bits | 0x80000000U;
}

inline float from_ordered(uint32_t ordered) {
  return std::bit_cast<float>(ordered >> 31U != 0 ? ordered & 0x7FFFFFFFU : ~ordered);
}

// What is known of some values besides their bins.
template <typename Count>
struct Tally {
  Count zeros, nans, infinities;
  uint32_t ordered_max;
  uint32_t complement_of_ordered_min;

  // Returns the bin that `value` is to be counted in, or kNoBin.
  WRING_HOST_DEVICE int note(float value) {
    if (!(scalar::abs(value) < scalar::kInfinity<float>)) {
      nans += scalar::is_nan(value) ? 1 : 0;
      infinities += scalar::is_nan(value) ? 0 : 1;
      return kNoBin;
    }
    const uint32_t ordered = to_ordered(value == 0 ? 0.0F : value);
    ordered_max = scalar::max(ordered_max, ordered);
    complement_of_ordered_min = scalar::max(complement_of_ordered_min, ~ordered);
    zeros += value == 0 ? 1 : 0;
    return value == 0 ? kNoBin : static_cast<int>(std::bit_cast<uint32_t>(value) >> 16U);
  }
};

struct HistogramCounts {
  using Count = unsigned long long;  // which atomicAdd takes

  Count bins[kBinCount];
  Tally<Count> tally;
};

}  // namespace wring::cuda
