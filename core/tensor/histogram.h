#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <map>

#include "core/tensor/tensor.h"

namespace wring {

// Counts of float32 values, keyed by their leading 16 bits. The grid is the same for every tensor,
// so no pass is needed to find a range, and two histograms merge exactly.
struct Histogram {
  static constexpr int kMantissaBits = 7;
  static constexpr int kBinsPerOctave = 1 << kMantissaBits;
  static constexpr int kOctaves = 512;
  using Octave = std::array<int64_t, kBinsPerOctave>;

  // Finite values other than zero, keyed by sign and exponent bits. Only occupied octaves appear.
  std::map<int, Octave> octaves;
  int64_t zeros = 0;
  int64_t nans = 0;
  int64_t infinities = 0;

  // Over finite values, zeros included; a zero is always +0. With none, min > max.
  float min = std::numeric_limits<float>::infinity();
  float max = -std::numeric_limits<float>::infinity();

  bool operator==(const Histogram&) const = default;
};

// A histogram that grows in a device's memory. One thread may use it at a time.
class HistogramCounter {
 public:
  virtual ~HistogramCounter() = default;

  // `x` is float32, on the counter's device, with any strides.
  virtual void add(const Tensor& x) = 0;
  virtual Histogram read() = 0;
};

}  // namespace wring
