#pragma once

#include <cstdint>

namespace wring {

// 64 well-mixed bits that depend only on `key` and `counter` (SplitMix64). With no state, the
// result cannot depend on which rank or thread asks, or in what order. Nest calls to add keys.
constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31U);
}

}  // namespace wring
