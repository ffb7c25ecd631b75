#pragma once

#include <cstdint>

namespace wring {

// `count` must not be negative, and `divisor` must be positive.
constexpr int64_t divide_up(int64_t count, int64_t divisor) {
  return count / divisor + (count % divisor > 0 ? 1 : 0);
}

constexpr int64_t round_up(int64_t count, int64_t step) { return divide_up(count, step) * step; }

}  // namespace wring
