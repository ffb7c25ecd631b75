#pragma once

#include <cstdint>
#include <vector>

namespace wring {

struct KnapsackOption {
  int64_t bytes;
  double cost;  // finite
};

// The place of one option in each group, such that their bytes add up to at most `capacity` and
// their costs to as little as can be. It is exact. If nothing fits, it gives the smallest options.
std::vector<size_t> solve_knapsack(const std::vector<std::vector<KnapsackOption>>& groups,
                                   int64_t capacity);

}  // namespace wring
