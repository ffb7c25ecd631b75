#pragma once

#include <bit>
#include <cmath>

#include "core/tensor/rounding/strip_job.h"
#include "core/tensor/scalar_math.h"

namespace wring::cuda {
namespace rounding {

// On a GPU, each thread has one output.
using Real = float;

WRING_HOST_DEVICE inline Real lesser(Real a, Real b) { return a < b ? a : b; }
WRING_HOST_DEVICE inline Real greater(Real a, Real b) { return a > b ? a : b; }
WRING_HOST_DEVICE inline Real magnitude(Real x) { return std::fabs(x); }
WRING_HOST_DEVICE inline Real nearest_integer(Real x) { return std::nearbyint(x); }
WRING_HOST_DEVICE inline Real integer_below(Real x) { return std::floor(x); }
WRING_HOST_DEVICE inline Real multiply_add(Real a, Real b, Real c) { return std::fma(a, b, c); }
WRING_HOST_DEVICE inline Real choose(bool test, Real a, Real b) { return test ? a : b; }
WRING_HOST_DEVICE inline Real load_real(const float* value) { return *value; }
WRING_HOST_DEVICE inline void store_real(Real x, float* value) { *value = x; }
WRING_HOST_DEVICE inline void store_byte(Real x, uint8_t* byte) { *byte = static_cast<uint8_t>(x); }

WRING_HOST_DEVICE inline Real power_below(Real x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & 0x7F800000U);
}

WRING_HOST_DEVICE inline Real look_up(const float* table, Real place) {
  return table[static_cast<int>(place)];
}

#include "core/tensor/rounding/grid_search.h"
#include "core/tensor/rounding/strip_rounder.h"

}  // namespace rounding

struct RoundingBody {
  StripJob job;

  WRING_HOST_DEVICE void operator()(int64_t output) const {
    rounding::GridSearch search(job);
    rounding::StripRounder<rounding::GridSearch>(job, search, output).run();
  }
};

}  // namespace wring::cuda
