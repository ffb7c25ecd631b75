#include "core/stats/tensor_stats.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <barrier>
#include <cmath>
#include <random>
#include <thread>

namespace wring {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
const StatsRequest kEverything{.sample_extremes = true, .channel_axis = 1, .channel_spread = true};

double sum_of(const std::vector<double>& terms) {
  ExactSum sum;
  for (const double term : terms) sum.add(term);
  return sum.value();
}

TEST(ExactSum, KeepsWhatFloatingPointWouldCancel) {
  EXPECT_EQ(sum_of({1e60, 1e-30, -1e60}), 1e-30);
  EXPECT_EQ(sum_of({-1e60, -0.1, 1e60}), -0.1);
  EXPECT_EQ(sum_of({0x1p287, 0x1p287, 0x1p-224, -0x1p287, -0x1p287}), 0x1p-224);
  EXPECT_EQ(sum_of({}), 0);
  EXPECT_TRUE(std::isnan(sum_of({1, kInfinity})));
  EXPECT_TRUE(std::isnan(sum_of({0x1p288})));
}

TEST(ExactSum, IsTheSameInAnyOrderAndGrouping) {
  std::mt19937 random(1);
  std::vector<double> terms(500);
  for (double& term : terms) {
    term = std::ldexp(std::normal_distribution<>()(random), static_cast<int>(random() % 500) - 260);
  }
  const double expected = sum_of(terms);
  for (int trial = 0; trial < 50; ++trial) {
    std::ranges::shuffle(terms, random);
    std::vector<ExactSum> parts(1 + random() % 7);
    for (const double term : terms) parts[random() % parts.size()].add(term);
    ExactSum total;
    for (const ExactSum& part : parts) total.merge(part);
    ASSERT_EQ(total.value(), expected);
  }
}

// [2, 3, 5] values of many magnitudes, with the odd zero, NaN and infinity.
Tensor wild_batch(std::mt19937& random) {
  const std::vector<float> special{0.0F, -0.0F, kInfinity, std::nanf(""), 1e-42F};
  const int exponent = static_cast<int>(random() % 80) - 40;
  std::vector<float> values(30);
  for (float& value : values)
    value = std::ldexp(std::normal_distribution<float>()(random), exponent);
  if (random() % 3 == 0) values[random() % 30] = special[random() % special.size()];
  return Tensor::of({2, 3, 5}, values);
}

TensorStats collect(const Tensors& batches) {
  StatsCollector collector(kEverything, host());
  for (const Tensor& batch : batches) collector.add(batch, batch.dim(0));
  return collector.finish();
}

// Each record on a thread of its own, joined by a real all-reduce.
void merge_as_ranks(std::vector<TensorStats>& ranks) {
  std::vector<std::vector<int64_t>> sent(ranks.size());
  std::barrier together(std::ssize(ranks));
  const auto run = [&](size_t rank) {
    const auto reducer = [&](auto combine) {
      return [&, combine](std::span<int64_t> values) {
        sent[rank].assign(values.begin(), values.end());
        together.arrive_and_wait();
        for (size_t other = 0; other < ranks.size(); ++other) {
          EXPECT_EQ(sent[other].size(), values.size());
          if (other != rank) std::ranges::transform(values, sent[other], values.begin(), combine);
        }
        together.arrive_and_wait();
      };
    };
    merge_across_ranks({&ranks[rank], 1}, {reducer(std::plus{}),
                                           reducer([](auto a, auto b) { return std::max(a, b); })});
  };
  std::vector<std::jthread> threads;
  threads.reserve(ranks.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank) threads.emplace_back(run, rank);
}

TEST(TensorStats, MergeIsExactInAnyOrderOnAnyNumberOfRanks) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 60; ++trial) {
    Tensors batches(random() % 9);
    for (Tensor& batch : batches) batch = wild_batch(random);
    const TensorStats expected = collect(batches);

    std::ranges::shuffle(batches, random);
    std::vector<Tensors> shards(1 + random() % 7);  // some stay empty
    for (const Tensor& batch : batches) shards[random() % shards.size()].push_back(batch);
    std::vector<TensorStats> ranks;
    TensorStats merged;
    for (const Tensors& shard : shards) merged.merge(ranks.emplace_back(collect(shard)));
    ASSERT_EQ(merged, expected) << "trial " << trial;

    merge_as_ranks(ranks);
    for (const TensorStats& stats : ranks) ASSERT_EQ(stats, expected) << "trial " << trial;
  }
}

TEST(TensorStats, HoldsEachFigure) {
  const TensorStats stats =
      collect({Tensor::of<float>({2, 2}, {1, -4, 0, 3}), Tensor::of<float>({1, 2}, {2, 7})});
  EXPECT_EQ(finite_count(stats.histogram), 6);
  EXPECT_EQ(stats.histogram.min, -4);
  EXPECT_EQ(stats.histogram.max, 7);
  EXPECT_EQ(stats.samples, 3);
  EXPECT_EQ(stats.sample_min_sum.value(), -4 + 0 + 2);
  EXPECT_EQ(stats.sample_max_sum.value(), 1 + 3 + 7);
  EXPECT_EQ(stats.sample_magnitude_sum.value(), 4 + 3 + 7);
  EXPECT_EQ(stats.values_per_channel, 3);
  EXPECT_EQ(stats.channel_sums.at(1).value(), -4 + 3 + 7);
  EXPECT_EQ(stats.channel_square_sums.at(1).value(), 16 + 9 + 49);
  EXPECT_EQ(stats.channel_minima, (std::vector<float>{0, -4}));
  EXPECT_EQ(stats.channel_maxima, (std::vector<float>{2, 7}));
}

TEST(TensorStats, PaddingCountsInNothing) {
  StatsCollector collector(kEverything, host());
  collector.add(Tensor::of<float>({3, 2}, {1, -4, 0, 3, 900, -kInfinity}), 3,
                Tensor::copy_of(std::array{true, true, false}.data(), {3, 1}, DType::kBool));
  EXPECT_EQ(collector.finish(), collect({Tensor::of<float>({2, 2}, {1, -4, 0, 3})}));
}

TEST(TensorStats, ChannelsThatVaryAreDroppedOnEveryRank) {
  const Tensors batches{Tensor::of<float>({1, 2}, {1, 2}), Tensor::of<float>({1, 1}, {3})};
  std::vector<TensorStats> ranks{collect({batches[0]}), collect({}), collect({batches[1]})};
  merge_as_ranks(ranks);
  EXPECT_TRUE(ranks[1].channels_varied);
  EXPECT_EQ(ranks[1], collect(batches));
}

}  // namespace
}  // namespace wring
