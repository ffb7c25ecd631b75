#include "quant/pack/group_rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

// Leaves AVX-512, AVX2 and the baseline.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/pack/group_rounding.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace wring::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, 16> kFloats;
constexpr size_t kWidth = hn::MaxLanes(kFloats);
// Each column waits for the one after it, so several vectors go side by side.
constexpr size_t kVectors = kOutputsAtOnce / kWidth;
using Floats = hn::Vec<decltype(kFloats)>;

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define WRING_FOR_VECTORS(v) HWY_UNROLL(8) for (size_t v = 0; v < kVectors; ++v)

HWY_INLINE Floats load(const Lanes& lanes, size_t vector) {
  return hn::LoadU(kFloats, lanes.data() + vector * kWidth);
}

HWY_INLINE void store(Floats values, Lanes& lanes, size_t vector) {
  hn::StoreU(values, kFloats, lanes.data() + vector * kWidth);
}

HWY_INLINE void find_nearest(const LevelLadder& ladder, const Floats* wanted, Floats* nearest) {
  const Floats lowest = hn::Set(kFloats, ladder.levels.front());
  if (ladder.is_even) {
    const Floats highest = hn::Set(kFloats, ladder.levels.back());
    WRING_FOR_VECTORS(v) nearest[v] = hn::Clamp(hn::Round(wanted[v]), lowest, highest);
    return;
  }
  WRING_FOR_VECTORS(v) nearest[v] = lowest;
  for (size_t rung = 1; rung < ladder.levels.size(); ++rung) {
    const Floats level = hn::Set(kFloats, ladder.levels[rung]);
    const Floats border = hn::Set(kFloats, (ladder.levels[rung - 1] + ladder.levels[rung]) / 2);
    WRING_FOR_VECTORS(v) nearest[v] = hn::IfThenElse(hn::Gt(wanted[v], border), level, nearest[v]);
  }
}

void round_lanes(const GroupProblem& problem, const LevelLadder& ladder, const GroupGrids& grids,
                 Lanes* levels, Lanes* errors, Lanes& total) {
  const size_t count = problem.targets.size();
  Lanes inverse;
  WRING_FOR_VECTORS(v) {
    const Floats scale = load(grids.scale, v);
    const Floats reciprocal = hn::Div(hn::Set(kFloats, 1), scale);
    store(hn::IfThenZeroElse(hn::Eq(scale, hn::Zero(kFloats)), reciprocal), inverse, v);
  }
  for (size_t k = count; k-- > 0;) {
    Floats aim[kVectors];
    Floats wanted[kVectors];
    Floats level[kVectors];
    WRING_FOR_VECTORS(v) aim[v] = load(problem.targets[k], v);
    for (size_t j = problem.coupling.empty() ? k : count - 1; j > k; --j) {
      const Floats coupling = hn::Set(kFloats, problem.coupling[k * count + j]);
      WRING_FOR_VECTORS(v) aim[v] = hn::MulAdd(coupling, load(errors[j], v), aim[v]);
    }
    WRING_FOR_VECTORS(v) {
      wanted[v] = hn::Mul(hn::Sub(aim[v], load(grids.offset, v)), load(inverse, v));
    }
    find_nearest(ladder, wanted, level);
    const Floats importance = hn::Set(kFloats, problem.importance[k]);
    WRING_FOR_VECTORS(v) {
      const Floats rounded = hn::MulAdd(level[v], load(grids.scale, v), load(grids.offset, v));
      const Floats miss = hn::Sub(aim[v], rounded);
      store(hn::MulAdd(hn::Mul(miss, importance), miss, load(total, v)), total, v);
      store(hn::Sub(load(problem.targets[k], v), rounded), errors[k], v);
      store(level[v], levels[k], v);
    }
  }
}

#undef WRING_FOR_VECTORS

}  // namespace wring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace wring {
namespace {

HWY_EXPORT(round_lanes);

}  // namespace

LevelLadder::LevelLadder(const BlockScheme& scheme) {
  std::map<float, uint8_t> sorted;
  for (size_t code = 0; code < scheme.levels.size(); ++code) {
    if (std::isnan(scheme.levels[code])) continue;
    sorted.emplace(scheme.levels[code], static_cast<uint8_t>(code));
  }
  if (scheme.shuns_lowest) sorted.erase(sorted.begin());
  for (const auto& [level, code] : sorted) {
    levels.push_back(level);
    codes.push_back(code);
  }
  const auto leaves_gap = [](float level, float next) { return next != level + 1; };
  is_even = std::ranges::adjacent_find(levels, leaves_gap) == levels.end();
}

uint8_t LevelLadder::code_of(float level) const {
  size_t rung = 0;
  // It has no branch to mispredict, and a NaN gets the lowest.
  for (size_t step = std::bit_floor(levels.size()); step > 0; step /= 2) {
    const size_t next = std::min(rung + step, levels.size() - 1);
    rung = levels[next] <= level ? next : rung;
  }
  return codes[rung];
}

Lanes round_group(const GroupProblem& problem, const LevelLadder& ladder, const GroupGrids& grids,
                  Lanes* levels, Lanes* scratch) {
  Lanes errors{};
  HWY_DYNAMIC_DISPATCH(round_lanes)(problem, ladder, grids, levels, scratch, errors);
  return errors;
}

}  // namespace wring
#endif
