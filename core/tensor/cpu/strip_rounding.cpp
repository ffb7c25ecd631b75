#include <cmath>
#include <functional>

#include "core/tensor/cpu/layers.h"
#include "core/tensor/scalar_math.h"

// Leaves AVX-512, AVX2 and the baseline.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/tensor/cpu/strip_rounding.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace wring::cpu::HWY_NAMESPACE {
namespace {

// clang-format off
#include "core/tensor/rounding/vector_real.h"
#include "core/tensor/rounding/grid_search.h"
#include "core/tensor/rounding/strip_rounder.h"
// clang-format on

void round_outputs(const StripJob& job) {
  GridSearch search(job);
  for (int64_t first = 0; first < job.outputs; first += kOutputsAtOnce) {
    StripRounder(job, search, first).run();
  }
}

}  // namespace
}  // namespace wring::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace wring::cpu {

HWY_EXPORT(round_outputs);

void round_strip(const GridRules& rules, const Strip& strip) {
  HWY_DYNAMIC_DISPATCH(round_outputs)(StripJob::of(rules, strip, std::mem_fn(&Tensor::address)));
}

}  // namespace wring::cpu
#endif
