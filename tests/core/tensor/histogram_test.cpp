#include <bit>
#include <cmath>

#include "core/base/random.h"
#include "core/tensor/math.h"
#include "tests/support/tensors.h"

namespace wring {
namespace {

using Limits = std::numeric_limits<float>;

Histogram count_one_by_one(const std::vector<float>& values) {
  Histogram histogram;
  for (const float value : values) {
    if (!std::isfinite(value)) {
      ++(std::isnan(value) ? histogram.nans : histogram.infinities);
      continue;
    }
    histogram.min = std::min(histogram.min, value);
    histogram.max = std::max(histogram.max, value);
    const auto key = static_cast<int>(std::bit_cast<uint32_t>(value) >> 16U);
    ++(value == 0
           ? histogram.zeros
           : histogram.octaves[key / Histogram::kBinsPerOctave][key % Histogram::kBinsPerOctave]);
  }
  return histogram;
}

class Histograms : public test::DeviceTest {
 protected:
  static Histogram count(const std::vector<float>& values) {
    const auto counter = device().make_histogram();
    counter->add(to_device(Tensor::of(values), device()));
    return counter->read();
  }
};
WRING_TEST_ON_DEVICES(Histograms);

TEST_P(Histograms, CountArbitraryBitsAtEveryLength) {
  for (const size_t length : {0, 1, 7, 8, 9, 15, 17, 511, 512, 513, 5000}) {
    std::vector<float> values(length);
    for (size_t index = 0; index < length; ++index) {
      const uint64_t bits = random_bits(length, index);
      values[index] = bits >> 63U == 0 ? 0 : std::bit_cast<float>(static_cast<uint32_t>(bits));
    }
    EXPECT_EQ(count(values), count_one_by_one(values)) << length << " values";
  }
}

TEST_P(Histograms, CountEachSpecialValueAloneAndInCompany) {
  const auto nan_with_the_key_of_infinity = std::bit_cast<float>(0x7F800001U);
  for (const float special :
       {0.0F, -0.0F, Limits::denorm_min(), -Limits::denorm_min(), Limits::min(), Limits::max(),
        Limits::lowest(), Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN(),
        nan_with_the_key_of_infinity}) {
    std::vector<float> values(40, 1.5F);
    values[0] = values[21] = special;
    EXPECT_EQ(count({special}), count_one_by_one({special})) << special;
    EXPECT_EQ(count(values), count_one_by_one(values)) << special;
  }
}

TEST_P(Histograms, AZeroBoundIsPositive) {
  const Histogram histogram = count({-0.0F, -0.0F});
  EXPECT_FALSE(std::signbit(histogram.min));
  EXPECT_FALSE(std::signbit(histogram.max));
}

TEST_P(Histograms, InterleavedCountersAccumulateAnyViewsApart) {
  test::RandomTensors random(1, device());
  const std::array counters = {device().make_histogram(), device().make_histogram()};
  std::array<std::vector<float>, 2> seen;
  for (size_t trial = 0; trial < 40; ++trial) {
    const Tensor x = random.view<float>(random.shape());
    counters[trial % 2]->add(x);
    for (const float value : test::elements<float>(x)) seen[trial % 2].push_back(value);
    EXPECT_EQ(counters[trial % 2]->read(), count_one_by_one(seen[trial % 2]));
  }
}

}  // namespace
}  // namespace wring
