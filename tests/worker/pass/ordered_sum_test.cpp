#include "worker/pass/ordered_sum.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/tensor/device.h"
#include "tests/worker/thread_ranks.h"

namespace wring {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr int64_t kLengthOfTerm = 64;

// Of such unlike sizes that nearly every order gives another sum.
Tensor term_of(int64_t number) {
  std::mt19937 engine(number);
  std::vector<float> values(kLengthOfTerm);
  for (float& value : values) {
    value = std::ldexp(std::normal_distribution<float>()(engine), static_cast<int>(engine() % 20));
  }
  return Tensor::of(values);
}

std::vector<float> sum_in_order(const std::vector<int64_t>& order) {
  OrderedSum sum(std::ssize(order));
  for (const int64_t number : order) sum.add({number, number + 1}, term_of(number));
  const Tensors branches = sum.take_branches();
  EXPECT_EQ(branches.size(), 1);
  return branches.front().to_vector<float>();
}

std::vector<int64_t> numbers_below(int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

TEST(OrderedSum, BranchesAreTheLargestThatFit) {
  EXPECT_THAT(branches_of({0, 7}, 7), ElementsAre(Stretch{0, 7}));
  EXPECT_THAT(branches_of({1, 6}, 7), ElementsAre(Stretch{1, 2}, Stretch{2, 4}, Stretch{4, 6}));
  EXPECT_THAT(branches_of({3, 3}, 7), ElementsAre());
}

TEST(OrderedSum, IsTheSumWhateverOrderItsTermsComeIn) {
  std::mt19937 engine(0);
  for (const int64_t count : {1, 2, 5, 16, 23}) {
    std::vector<int64_t> order = numbers_below(count);
    const std::vector<float> expected = sum_in_order(order);
    double exact = 0;
    for (const int64_t number : order) exact += term_of(number).to_vector<float>()[0];
    EXPECT_NEAR(expected[0], exact, 1);
    for (int trial = 0; trial < 5; ++trial) {
      std::ranges::shuffle(order, engine);
      EXPECT_EQ(sum_in_order(order), expected) << count << " terms";
    }
  }
}

TEST(OrderedSum, IsTheSameOnAnyRanksWithAnyThreads) {
  for (const int64_t count : {1, 3, 13}) {
    const std::vector<float> expected = sum_in_order(numbers_below(count));
    for (const int ranks : {1, 2, 3, 7}) {
      const auto work = [&](Team& team) {
        const Seating seating = Seating::of(team, 1 + team.rank() % 3);
        const Stretch own = seating.share(team.rank(), count);
        std::vector<SumForOwner> sums;
        for (int owner = 0; owner < ranks; ++owner) {
          OrderedSum sum(count);
          for (int64_t at = own.first; at < own.end; ++at) sum.add({at, at + 1}, term_of(at));
          sums.push_back({owner, {kLengthOfTerm}, sum.take_branches()});
        }
        const Tensors totals = sum_to_owners(team, seating, count, std::move(sums), host());
        EXPECT_EQ(std::ranges::count_if(totals, &Tensor::defined), 1);
        EXPECT_EQ(totals[team.rank()].to_vector<float>(), expected) << ranks << " ranks";
      };
      EXPECT_THAT(run_ranks(ranks, work), Each(""));
    }
  }
}

TEST(Seating, SharesGoByThreadsAndOwnersTakeTurns) {
  const Seating seating({2, 1, 3});
  EXPECT_EQ(seating.share(0, 12), (Stretch{0, 4}));
  EXPECT_EQ(seating.share(1, 12), (Stretch{4, 6}));
  EXPECT_EQ(seating.share(2, 12), (Stretch{6, 12}));
  EXPECT_EQ(seating.share(0, 1), (Stretch{0, 1}));
  std::vector<int> owners(7);
  for (int64_t task = 0; task < std::ssize(owners); ++task) owners[task] = seating.owner(task);
  EXPECT_THAT(owners, ElementsAre(0, 1, 2, 0, 2, 2, 0));
}

}  // namespace
}  // namespace wring
