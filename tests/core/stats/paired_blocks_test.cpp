#include "core/stats/paired_blocks.h"

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "core/stats/encoding.h"

namespace wring {
namespace {

// Decided classes, against labels that are all 1.
MetricInput answers(const std::vector<int64_t>& classes, int64_t first_sample = 0) {
  const Tensor value = Tensor::of(classes);
  return {.first_sample = first_sample,
          .samples = value.size(),
          .outputs = {{"y", value, value}},
          .labels = Tensor::of(std::vector<int64_t>(classes.size(), 1))};
}

double margin_of(const std::vector<int64_t>& before, const std::vector<int64_t>& after) {
  const std::unique_ptr<Metric> metric = make_metric({.name = "top1"});
  PairedBlocks blocks(std::ssize(before));
  const MetricInput baseline = answers(before);
  blocks.add(*metric, &baseline, answers(after));
  return blocks.margin(*metric);
}

TEST(PairedBlocks, CoversTheTrueDropAboutNineteenTimesInTwenty) {
  constexpr int kRuns = 200;
  constexpr int kSamples = 100;
  constexpr double kLost = 0.12;
  constexpr double kWon = 0.06;
  int covered = 0;
  for (int seed = 0; seed < kRuns; ++seed) {
    std::mt19937 engine(seed);
    std::discrete_distribution<int> fate{kLost, kWon, 0.6, 0.22};
    std::vector<int64_t> before;
    std::vector<int64_t> after;
    double drop = 0;
    for (int sample = 0; sample < kSamples; ++sample) {
      const int outcome = fate(engine);
      before.push_back(outcome == 0 || outcome == 2 ? 1 : 0);
      after.push_back(outcome == 1 || outcome == 2 ? 1 : 0);
      drop += static_cast<double>(before.back() - after.back()) / kSamples;
    }
    covered += std::abs(drop - (kLost - kWon)) <= margin_of(before, after) ? 1 : 0;
  }
  EXPECT_THAT(covered, testing::AllOf(testing::Ge(184), testing::Le(198)));
}

TEST(PairedBlocks, ClaimsNoCertaintyWhenNoAnswerChanged) {
  const std::vector<int64_t> right(100, 1);
  EXPECT_NEAR(margin_of(right, right), 0.028, 0.001);
  EXPECT_TRUE(std::isnan(margin_of({1}, {0})));
}

TEST(PairedBlocks, MergesAcrossBatchesThatSplitABlock) {
  std::vector<int64_t> after(3000, 1);
  for (size_t sample = 0; sample < after.size(); sample += 7) after[sample] = 0;
  const std::unique_ptr<Metric> metric = make_metric({.name = "top1"});
  PairedBlocks whole(3000);
  for (const int64_t first : {2000, 0, 1000}) {
    PairedBlocks part(3000);
    const MetricInput baseline = answers(std::vector<int64_t>(1000, 1), first);
    part.add(*metric, &baseline,
             answers({after.begin() + first, after.begin() + first + 1000}, first));
    whole.merge(decoded<PairedBlocks>(encode(part)));
  }
  EXPECT_EQ(whole.margin(*metric), margin_of(std::vector<int64_t>(3000, 1), after));
}

}  // namespace
}  // namespace wring
