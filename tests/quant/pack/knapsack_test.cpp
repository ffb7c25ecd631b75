#include "quant/pack/knapsack.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace wring {
namespace {

using Groups = std::vector<std::vector<KnapsackOption>>;

KnapsackOption sum_of(const Groups& groups, const std::vector<size_t>& chosen) {
  KnapsackOption sum{0, 0};
  for (size_t group = 0; group < groups.size(); ++group) {
    sum.bytes += groups[group].at(chosen.at(group)).bytes;
    sum.cost += groups[group][chosen[group]].cost;
  }
  return sum;
}

double least_cost_by_trying_all(const Groups& groups, size_t first, int64_t capacity) {
  if (capacity < 0) return INFINITY;
  if (first == groups.size()) return 0;
  double least = INFINITY;
  for (const auto& [bytes, cost] : groups[first]) {
    least = std::min(least, cost + least_cost_by_trying_all(groups, first + 1, capacity - bytes));
  }
  return least;
}

// Few distinct numbers make ties, and options that are no better for being larger.
Groups random_groups(std::mt19937& random) {
  const uint32_t sizes = random() % 2 == 0 ? 6 : 1000;
  const bool has_ties = random() % 2 == 0;
  Groups groups(random() % 7);
  for (auto& group : groups) {
    const int64_t scale = random() % 4 == 0 ? 50 : 1;
    group.resize(1 + random() % 4);
    for (auto& [bytes, cost] : group) {
      bytes = scale * static_cast<int64_t>(random() % sizes);
      cost = has_ties ? static_cast<double>(random() % 5) : std::exp2(-1e-3 * (random() % 20000));
    }
  }
  return groups;
}

TEST(Knapsack, AgreesWithTryingAll) {
  std::mt19937 random(7);
  int impossible = 0;
  for (int round = 0; round < 2000; ++round) {
    const Groups groups = random_groups(random);
    int64_t least = 0;
    int64_t most = 0;
    for (const auto& group : groups) {
      least += std::ranges::min(group, {}, &KnapsackOption::bytes).bytes;
      most += std::ranges::max(group, {}, &KnapsackOption::bytes).bytes;
    }
    const int64_t capacity = least - 1 + static_cast<int64_t>(random() % (most - least + 3));
    const KnapsackOption found = sum_of(groups, solve_knapsack(groups, capacity));
    if (capacity < least) {
      ++impossible;
      ASSERT_EQ(found.bytes, least) << round;
      continue;
    }
    ASSERT_LE(found.bytes, capacity) << round;
    ASSERT_NEAR(found.cost, least_cost_by_trying_all(groups, 0, capacity), 1e-12) << round;
  }
  EXPECT_GT(impossible, 10);
}

TEST(Knapsack, SpendsNothingOnWhatGainsNothing) {
  const Groups groups{{{9, 1}, {4, 1}}, {{5, 3}, {6, 2}}};
  EXPECT_EQ(solve_knapsack(groups, INT64_MAX), (std::vector<size_t>{1, 1}));
}

// As many matrices as a model of 70 billion weights has, and a table whose size shares no factor
// with theirs.
TEST(Knapsack, LeavesNoBetterExchangeInALargeModel) {
  std::mt19937 random(1);
  Groups groups;
  for (int matrix = 0; matrix < 561; ++matrix) {
    const int64_t rows = matrix == 0 ? 128257 : std::array{1024, 8192, 28672}[matrix % 3];
    const double sensitivity = std::exp2(1e-3 * (random() % 6000));
    auto& group = groups.emplace_back();
    for (const int64_t block : {74, 84, 98, 110, 136, 144, 160, 176, 192, 210, 272}) {
      group.push_back({rows * 32 * block, sensitivity * std::exp2(-block / 16.0)});
    }
  }
  const int64_t capacity = 33'000'000'001;
  const std::vector<size_t> chosen = solve_knapsack(groups, capacity);
  const int64_t spare = capacity - sum_of(groups, chosen).bytes;
  ASSERT_GE(spare, 0);
  std::vector<std::pair<size_t, KnapsackOption>> moves;
  for (size_t group = 0; group < groups.size(); ++group) {
    const KnapsackOption& own = groups[group][chosen[group]];
    for (size_t other = std::max<size_t>(chosen[group], 1) - 1;
         other < std::min(chosen[group] + 2, groups[group].size()); ++other) {
      const auto [bytes, cost] = groups[group][other];
      moves.push_back({group, {bytes - own.bytes, cost - own.cost}});
    }
  }
  double best = 0;
  for (const auto& [first, a] : moves) {
    for (const auto& [second, b] : moves) {
      if (first < second && a.bytes + b.bytes <= spare) best = std::min(best, a.cost + b.cost);
    }
  }
  EXPECT_GT(best, -1e-9);
}

}  // namespace
}  // namespace wring
