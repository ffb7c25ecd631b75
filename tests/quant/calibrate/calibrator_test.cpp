#include "quant/calibrate/calibrator.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace wring {
namespace {

using Values = std::vector<float>;

TensorStats stats_of(const Values& values, int64_t samples = 1) {
  StatsCollector collector({.sample_extremes = true}, host());
  collector.add(Tensor::of({samples, std::ssize(values) / samples}, values), samples);
  return collector.finish();
}

NumberFormat bytes(Symmetry symmetry = Symmetry::kAsymmetric, DType type = DType::kUInt8) {
  return integer_format(type, 8, symmetry);
}

NumberFormat unsigned_bits(int bits) {
  return integer_format(DType::kUInt8, bits, Symmetry::kAsymmetric);
}

Interval calibrate(const std::string& name, const TensorStats& stats,
                   const NumberFormat& format = bytes(), double percentile = 99.9) {
  return find_calibrator(name).choose({stats, Distribution(stats.histogram), format, percentile});
}

// Heavy-tailed, as activations are; after a Relu if `rectified`.
Values activations(unsigned seed, bool rectified, size_t count = 20000) {
  std::mt19937 random(seed);
  std::student_t_distribution<float> draw(5);
  Values values(count);
  for (float& value : values)
    value = rectified ? std::max(0.0F, draw(random)) : draw(random) + 0.5F;
  return values;
}

double rounded(double value, const Grid& grid) {
  const Interval span = grid.span();
  return std::clamp(std::nearbyint(value / grid.scale) * grid.scale, span.low, span.high);
}

double exact_error(const Values& values, const Grid& grid) {
  double sum = 0;
  for (const float value : values) sum += std::pow(rounded(value, grid) - value, 2);
  return sum / static_cast<double>(values.size());
}

TEST(Grid, HoldsZeroAndCoversAnyRange) {
  std::mt19937 random(1);
  const auto bound = [&] {
    return random() % 4 == 0 ? 0
                             : std::pow(10.0, std::uniform_real_distribution<>(-40, 38)(random));
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const Interval range{-bound(), bound()};
    const DType type = random() % 2 == 0 ? DType::kUInt8 : DType::kInt8;
    const auto bits = static_cast<int>(2 + random() % 7);
    const NumberFormat format = integer_format(type, bits, static_cast<Symmetry>(random() % 3));
    const Grid grid = fit_grid(range, format);
    ASSERT_TRUE(std::isfinite(grid.scale) && grid.scale > 0);
    ASSERT_GE(grid.zero_point, grid.codes.lowest);
    ASSERT_LE(grid.zero_point, grid.codes.highest);
    ASSERT_LE(grid.span().low, range.low + 0.501 * grid.scale);
    ASSERT_GE(grid.span().high, range.high - 0.501 * grid.scale);
  }
}

TEST(Grid, PlacesZeroAsEachSymmetryAsks) {
  EXPECT_EQ(fit_grid({-1, 3}, bytes()).zero_point, 64);
  EXPECT_EQ(fit_grid({-1, 3}, bytes(Symmetry::kSymmetric)).zero_point, 128);
  EXPECT_EQ(fit_grid({0, 3}, bytes(Symmetry::kSymmetric)).zero_point, 0);
  EXPECT_EQ(fit_grid({0, 3}, bytes(Symmetry::kAsymmetric, DType::kInt8)).zero_point, -128);
  EXPECT_EQ(fit_grid({0, 3}, bytes(Symmetry::kSigned, DType::kInt8)).zero_point, 0);
  EXPECT_LE(fit_grid({0, 6}, bytes()).span().high, 6);
}

TEST(Distribution, PredictsTheErrorOfTheValuesThemselves) {
  for (const bool rectified : {false, true}) {
    const Values values = activations(2, rectified);
    const Distribution distribution(stats_of(values).histogram);
    for (const int bits : {2, 4, 8}) {
      for (const double threshold : {1.0, 4.0, 20.0}) {
        const Grid grid = fit_grid({rectified ? 0 : -threshold, threshold}, unsigned_bits(bits));
        const auto predicted = distribution.distortion(grid);
        const double exact = exact_error(values, grid);
        EXPECT_NEAR(predicted.rounding_error + predicted.clipping_error, exact, exact * 0.02);
      }
    }
  }
}

TEST(Calibrator, MseMatchesASearchOverTheValuesThemselves) {
  for (const int bits : {3, 8}) {
    const Values values = activations(3, true, 8000);
    const double greatest = std::ranges::max(values);
    double least = std::numeric_limits<double>::infinity();
    for (int percent = 10; percent <= 100; ++percent) {
      least = std::min(
          least, exact_error(values, fit_grid({0, greatest * percent / 100}, unsigned_bits(bits))));
    }
    const Interval chosen = calibrate("mse", stats_of(values), unsigned_bits(bits));
    EXPECT_LE(exact_error(values, fit_grid(chosen, unsigned_bits(bits))), least * 1.04);
  }
}

TEST(Calibrator, HistMatchesTheSortedMagnitudes) {
  Values values = activations(4, false);
  const Interval chosen = calibrate("hist", stats_of(values), bytes(), 99);
  for (float& value : values) value = std::abs(value);
  std::ranges::sort(values);
  EXPECT_NEAR(chosen.high, values[19800], values[19800] * 0.01);
  EXPECT_EQ(chosen.low, -chosen.high);
}

// The definition, bin by bin, with no running totals.
double divergence(const std::vector<double>& shares, int kept, int levels) {
  std::vector<double> p(shares.begin(), shares.begin() + kept);
  std::vector<double> q(kept);
  for (int level = 0; level < levels; ++level) {
    const auto begin = p.begin() + level * kept / levels;
    const auto end = p.begin() + (level + 1) * kept / levels;
    const auto occupied = static_cast<double>(end - begin - std::count(begin, end, 0.0));
    for (auto bin = begin; bin != end; ++bin) {
      if (*bin > 0) q[bin - p.begin()] = std::accumulate(begin, end, 0.0) / occupied;
    }
  }
  p.back() += std::accumulate(shares.begin() + kept, shares.end(), 0.0);
  const double p_total = std::accumulate(p.begin(), p.end(), 0.0);
  const double q_total = std::accumulate(q.begin(), q.end(), 0.0);
  double sum = 0;
  for (int i = 0; i < kept; ++i) {
    if (p[i] > 0) sum += p[i] / p_total * std::log((p[i] / p_total) / (q[i] / q_total));
  }
  return sum;
}

TEST(Calibrator, KlFindsTheLeastDivergence) {
  const TensorStats stats = stats_of(activations(5, true));
  const std::vector<double> shares = Distribution(stats.histogram).linear_magnitudes(2048);
  const auto chosen = std::lround(calibrate("kl", stats).high / stats.histogram.max * 2048);
  const double least = divergence(shares, static_cast<int>(chosen), 255);
  for (int kept = 1024; kept <= 2048; ++kept) {
    if (shares[kept - 1] > 0) ASSERT_GE(divergence(shares, kept, 255), least - 1e-12) << kept;
  }
}

TEST(Calibrator, ExtremesAndTheirAverages) {
  const TensorStats stats = stats_of({-8, 2, -1, 4, 0, 6}, 3);
  EXPECT_EQ(calibrate("min_max", stats), (Interval{-8, 6}));
  EXPECT_EQ(calibrate("abs_max", stats), (Interval{-8, 8}));
  EXPECT_EQ(calibrate("avg", stats), (Interval{-3, 4}));
  EXPECT_EQ(calibrate("avg", stats, bytes(Symmetry::kSymmetric)), (Interval{-6, 6}));
}

TEST(Calibrator, PtfAndEmdClipAnOutlierWhenBitsAreFew) {
  Values values = activations(6, true);
  values[0] = 64;
  const TensorStats stats = stats_of(values);
  EXPECT_EQ(calibrate("ptf", stats, unsigned_bits(4)).high, 16);  // errors: 0.17 at 8, 0.16 at 16
  EXPECT_EQ(calibrate("ptf", stats).high, 64);
  EXPECT_LT(calibrate("emd", stats, unsigned_bits(4)).high, 32);
}

TEST(Calibrator, EveryOneCopesWithAwkwardTensors) {
  const std::vector<Values> cases{
      {5},         {-5, -5},        {0, 0, 0, 1},    {-3, -1},
      {1e-44F, 0}, {3e38F, -3e38F}, {6, 6, 6, 0.1F}, {std::nanf(""), 2}};
  for (const std::string& name : calibrator_names()) {
    for (const Values& values : cases) {
      const TensorStats stats = stats_of(values);
      const double greatest = Distribution(stats.histogram).range().magnitude();
      const Interval chosen = calibrate(name, stats);
      EXPECT_LE(chosen.magnitude(), greatest) << name << " " << values[0];
      EXPECT_GE(chosen.magnitude(), greatest * 0.29) << name << " " << values[0];
    }
  }
}

}  // namespace
}  // namespace wring
