#include <algorithm>
#include <cmath>
#include <span>

#include "core/tensor/cpu/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/strides.h"

// Leaves AVX-512, AVX2 and the baseline.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/tensor/cpu/histogram.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#ifndef WRING_HISTOGRAM_SURVEY
#define WRING_HISTOGRAM_SURVEY
namespace wring::cpu {

// What one pass over some values finds, besides their bins.
struct Survey {
  int64_t zeros;
  float min;  // meaningless if a value is not finite
  float max;
  // The bits of the least and greatest magnitude other than zero.
  uint32_t least_magnitude;
  uint32_t greatest_magnitude;
};

}  // namespace wring::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace wring::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Adds each value other than zero to `bins`, at its leading 16 bits. The keys of a block are first
// packed together, since half the values may be zeros in an order that no branch could predict.
Survey count_bins(const float* values, size_t count, uint32_t* bins) {
  constexpr size_t kBlock = 512;
  constexpr hn::CappedTag<float, 16> kFloats;
  constexpr hn::RebindToUnsigned<decltype(kFloats)> kWords;
  const size_t lanes = hn::Lanes(kFloats);
  const auto first = hn::Set(kFloats, values[0]);
  const auto one = hn::Set(kWords, 1);
  auto min = first;
  auto max = first;
  auto least_less_one = hn::Set(kWords, ~0U);  // zero wraps round, and so is never the least
  auto greatest = hn::Zero(kWords);
  const auto keys_of = [&](auto floats) HWY_ATTR {
    const auto magnitude = hn::BitCast(kWords, hn::Abs(floats));
    min = hn::Min(min, floats);
    max = hn::Max(max, floats);
    least_less_one = hn::Min(least_less_one, hn::Sub(magnitude, one));
    greatest = hn::Max(greatest, magnitude);
    return hn::ShiftRight<16>(hn::BitCast(kWords, floats));
  };
  const auto is_counted = [&](auto floats) HWY_ATTR {
    return hn::Ne(hn::BitCast(kWords, hn::Abs(floats)), hn::Zero(kWords));
  };

  size_t counted = 0;
  uint32_t keys[kBlock + 16];
  for (size_t at = 0; at < count;) {
    const size_t end = std::min(at + kBlock, count);
    size_t kept = 0;
    for (; at + lanes <= end; at += lanes) {
      const auto floats = hn::LoadU(kFloats, values + at);
      kept += hn::CompressStore(keys_of(floats), is_counted(floats), kWords, keys + kept);
    }
    if (at < end) {
      const auto floats = hn::LoadNOr(first, kFloats, values + at, end - at);
      const auto wanted = hn::And(is_counted(floats), hn::FirstN(kWords, end - at));
      kept += hn::CompressStore(keys_of(floats), wanted, kWords, keys + kept);
      at = end;
    }
    HWY_UNROLL(8)
    for (size_t key = 0; key < kept; ++key) ++bins[keys[key]];
    counted += kept;
  }
  return {static_cast<int64_t>(count - counted), hn::ReduceMin(kFloats, min),
          hn::ReduceMax(kFloats, max), hn::ReduceMin(kWords, least_less_one) + 1,
          hn::ReduceMax(kWords, greatest)};
}

}  // namespace wring::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace wring::cpu {
namespace {

HWY_EXPORT(count_bins);

constexpr int kExponentShift = 23;
constexpr int kNegativeOctaves = Histogram::kOctaves / 2;
constexpr int kNonFiniteExponent = 255;

class CpuHistogram : public HistogramCounter {
 public:
  void add(const Tensor& x) override {
    const Tensor dense = row_major(permute(x, memory_order(x)));
    // No 32-bit bin can overflow within a part.
    constexpr size_t kPart = size_t{1} << 30U;
    const std::span<const float> values = dense.values<float>();
    for (size_t at = 0; at < values.size(); at += kPart) {
      add_part(values.subspan(at, std::min(kPart, values.size() - at)));
    }
  }

  Histogram read() override { return histogram_; }

 private:
  void add_part(std::span<const float> values) {
    // All zero between calls, so that a thread's counters share it.
    thread_local std::vector<uint32_t> bins(Histogram::kOctaves * Histogram::kBinsPerOctave);
    const Survey survey =
        HWY_DYNAMIC_DISPATCH(count_bins)(values.data(), values.size(), bins.data());
    histogram_.zeros += survey.zeros;
    const auto least = static_cast<int>(survey.least_magnitude >> kExponentShift);
    const auto greatest = static_cast<int>(survey.greatest_magnitude >> kExponentShift);
    for (int exponent = least; exponent <= greatest; ++exponent) {
      drain_octave(bins, exponent);
      drain_octave(bins, exponent + kNegativeOctaves);
    }
    if (greatest == kNonFiniteExponent) {
      for (const float value : values) note(value);
    } else {
      note(survey.min);
      note(survey.max);
    }
  }

  void drain_octave(std::vector<uint32_t>& bins, int octave) {
    uint32_t* counts = &bins[octave * Histogram::kBinsPerOctave];
    uint32_t any = 0;
    for (int bin = 0; bin < Histogram::kBinsPerOctave; ++bin) any |= counts[bin];
    if (any == 0) return;
    if (octave % kNegativeOctaves != kNonFiniteExponent) {
      Histogram::Octave& totals = histogram_.octaves[octave];
      for (int bin = 0; bin < Histogram::kBinsPerOctave; ++bin) totals[bin] += counts[bin];
    }
    std::fill_n(counts, Histogram::kBinsPerOctave, 0);
  }

  void note(float value) {
    if (std::isnan(value)) {
      ++histogram_.nans;
    } else if (std::isinf(value)) {
      ++histogram_.infinities;
    } else {
      // Adding zero turns -0 into +0.
      histogram_.min = std::min(histogram_.min, value + 0.0F);
      histogram_.max = std::max(histogram_.max, value + 0.0F);
    }
  }

  Histogram histogram_;
};

}  // namespace

std::unique_ptr<HistogramCounter> make_histogram() { return std::make_unique<CpuHistogram>(); }

}  // namespace wring::cpu
#endif
