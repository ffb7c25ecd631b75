#include "quant/place/fewest_changes.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace wring {
namespace {

TEST(FewestChanges, FindsExactlyTheChangesThatAreNeeded) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 engine(seed);
    const size_t count = 1 + engine() % 500;
    Changes needed;
    std::ranges::sample(first_changes(count), std::back_inserter(needed), 1 + engine() % 4, engine);
    std::ranges::sort(needed);
    int trials = 0;
    const Suffices suffices = [&](const Changes& changes) {
      ++trials;
      return std::ranges::includes(changes, needed);
    };
    ASSERT_EQ(leading_run(0, count, suffices), needed.back() + 1);
    EXPECT_LE(trials, 18);
    EXPECT_EQ(without_needless(first_changes(needed.back() + 1), suffices), needed);
    EXPECT_EQ(leading_run(0, needed.back(), suffices), std::nullopt);
  }
}

}  // namespace
}  // namespace wring
