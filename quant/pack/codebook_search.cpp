#include "quant/pack/codebook_search.h"

#include <cmath>
#include <functional>

#include "core/tensor/layout.h"
#include "core/tensor/scalar_math.h"
#include "quant/pack/codebook_rounding.h"

// Leaves AVX-512, AVX2 and the baseline.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/pack/codebook_search.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace wring::HWY_NAMESPACE {
namespace {

// clang-format off
#include "core/tensor/rounding/vector_real.h"
#include "core/tensor/rounding/grid_search.h"
#include "core/tensor/rounding/strip_rounder.h"
// clang-format on

class CodebookSearch {
 public:
  CodebookSearch(const StripJob& job, const BlockScheme& scheme)
      : unconstrained_(job), scheme_(scheme), halved_(*scheme.codebook), tried_(scheme.group) {}

  Grid widen_factors(const Group& group, const Grid& factors) {
    return unconstrained_.widen_factors(group, factors);
  }

  Grid settle_factors(const Grid& factors) const {
    // A codebook has few entries with many large magnitudes, so it wants larger scales.
    constexpr float kHeadroom = 1.1F;
    return unconstrained_.settle_factors({magnitude(factors.scale) * kHeadroom});
  }

  Grid search(const Group& group, const Grid& factors, Real* levels) {
    describe(group);
    Grid best;
    Real least = NAN;  // which no error reaches
    // The good ones are mostly large, and once one is known, the small ones are soon given up.
    const auto [lowest, highest] = scheme_.multiples;
    for (int64_t multiple = highest; multiple >= lowest; multiple -= scheme_.multiple_step) {
      const Real scale = factors.scale * static_cast<float>(multiple);
      const Real error = load_real(
          round_to_codebook(problem_, halved_, as_lanes(scale), as_lanes(least), tried_.data())
              .data());
      const Test is_better = multiple == highest ? Real(0.0F) == 0.0F : error < least;
      least = choose(is_better, error, least);
      best.scale = choose(is_better, scale, best.scale);
      for (size_t k = 0; k < tried_.size(); ++k) {
        levels[k] = choose(is_better, load_real(tried_[k].data()), levels[k]);
      }
    }
    return best;
  }

 private:
  static Lanes as_lanes(Real x) {
    Lanes lanes;
    store_real(x, lanes.data());
    return lanes;
  }

  void describe(const Group& group) {
    const int64_t length = scheme_.group;
    problem_.targets.resize(length);
    problem_.importance.assign(length, 1);
    problem_.coupling.clear();
    for (int64_t k = 0; k < length; ++k) {
      problem_.targets[k] = as_lanes(group.targets[k]);
      if (group.pivots == nullptr) continue;
      problem_.importance[k] = group.pivots[k] * group.pivots[k];
      const float* row = group.coupling + k * group.stride;
      problem_.coupling.insert(problem_.coupling.end(), row, row + length);
    }
  }

  GridSearch unconstrained_;  // it takes the levels one weight at a time, which is far quicker
  const BlockScheme& scheme_;
  HalvedCodebook halved_;
  GroupProblem problem_;
  std::vector<Lanes> tried_;
};

void search_outputs(const StripJob& job, const BlockScheme& scheme) {
  CodebookSearch search(job, scheme);
  for (int64_t first = 0; first < job.outputs; first += kOutputsAtOnce) {
    StripRounder(job, search, first).run();
  }
}

}  // namespace
}  // namespace wring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace wring {
namespace {

HWY_EXPORT(search_outputs);

}  // namespace

void round_strip_to_codebook(const GridRules& rules, const BlockScheme& scheme, Strip& strip) {
  auto& [levels, weights, shared, pivots, coupling, owed, errors, rungs, grids] = strip;
  for (Tensor* part :
       {&levels, &weights, &shared, &pivots, &coupling, &owed, &errors, &rungs, &grids}) {
    if (part->defined()) *part = to_device(*part, host());
  }
  const StripJob job = StripJob::of(rules, strip, std::mem_fn(&Tensor::address));
  HWY_DYNAMIC_DISPATCH(search_outputs)(job, scheme);
}

}  // namespace wring
#endif
