#include "quant/pack/grid_search.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/tensor/convert.h"

namespace wring {
namespace {

// A group's greatest magnitude is put up to this many steps inside or beyond an end of the ladder.
constexpr float kReach = 1.25F;
// With offsets, each end of a group's range is cut by one of these, in steps.
constexpr std::array kCuts{-0.25F, 0.0F, 0.25F, 0.5F, 0.75F};
constexpr float kNudge = 0.1F;  // of a step, at the ladder's end

int count_reaches(const BlockScheme& scheme) {
  if (scheme.factor_type == FactorType::kPowerOfTwo) return 3;
  if (scheme.has_float_multiples) return 13;  // its scales are too coarse for more
  return scheme.code_bits() > 5 ? 7 : 17;
}

struct Extremes {
  Lanes low;
  Lanes high;
};

Extremes extremes_of(const GroupProblem& group) {
  Extremes found{group.targets[0], group.targets[0]};
  for (const Lanes& column : group.targets) {
    for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
      found.low[lane] = std::min(found.low[lane], column[lane]);
      found.high[lane] = std::max(found.high[lane], column[lane]);
    }
  }
  return found;
}

float larger_of(float a, float b) { return std::abs(a) > std::abs(b) ? a : b; }

}  // namespace

GridSearch::GridSearch(const BlockScheme& scheme)
    : scheme_(scheme), ladder_(scheme), levels_(scheme.group), scratch_(scheme.group) {}

GroupGrids GridSearch::fit_factors(const std::vector<GroupProblem>& groups) {
  factors_ = nullptr;
  GroupGrids largest;
  const auto sign = static_cast<float>(scheme_.offset_sign);
  for (const GroupProblem& group : groups) {
    least_error_.fill(std::numeric_limits<float>::infinity());
    scheme_.has_offsets() ? try_ranges(group) : try_extremes(group);
    for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
      largest.scale[lane] = larger_of(best_.scale[lane], largest.scale[lane]);
      largest.offset[lane] = std::max(sign * best_.offset[lane], largest.offset[lane]);
    }
  }
  const float most = larger_of(static_cast<float>(scheme_.multiples.lowest),
                               static_cast<float>(scheme_.multiples.highest));
  for (Lanes* factors : {&largest.scale, &largest.offset}) {
    for (float& factor : *factors) factor = storable_factor(scheme_.factor_type, factor / most);
  }
  return largest;
}

GroupGrids GridSearch::search(const GroupProblem& group, const GroupGrids& factors) {
  factors_ = &factors;
  best_ = {};
  least_error_.fill(std::numeric_limits<float>::infinity());
  if (scheme_.shared && !scheme_.has_multiples()) {
    best_ = factors;
  } else if (scheme_.has_zero_points) {
    try_zero_points(group);
  } else {
    scheme_.has_offsets() ? try_ranges(group) : try_extremes(group);
    if (scheme_.factor_type != FactorType::kPowerOfTwo && !scheme_.has_float_multiples) {
      try_neighbours(group);
    }
  }
  round_group(group, ladder_, best_, levels_.data(), scratch_.data());
  return best_;
}

void GridSearch::try_ranges(const GroupProblem& group) {
  auto [low, high] = extremes_of(group);
  // Such a scheme's multiples only subtract.
  if (scheme_.offset_sign < 0) {
    for (float& least : low) least = std::min(least, 0.0F);
  }
  const float steps = ladder_.levels.back();
  GroupGrids grids;
  for (const float low_cut : kCuts) {
    for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
      grids.offset[lane] =
          snap_offset(low[lane] + (high[lane] - low[lane]) * low_cut / steps, lane);
    }
    for (const float high_cut : kCuts) {
      for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
        const float top = high[lane] - (high[lane] - low[lane]) * high_cut / steps;
        grids.scale[lane] = snap_scale(std::max(top - grids.offset[lane], 0.0F) / steps, lane);
      }
      try_grids(group, grids);
    }
  }
}

// The range's middle falls between two zero points, and both are tried.
void GridSearch::try_zero_points(const GroupProblem& group) {
  const auto [low, high] = extremes_of(group);
  const float steps = ladder_.levels.back();
  const int reaches = count_reaches(scheme_);
  GroupGrids grids;
  for (int at = 0; at < 2 * reaches; ++at) {
    const int reach = at / 2;
    const float spanned = steps + kReach * (3.0F * reach / (reaches - 1) - 1);
    for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
      const float bottom = std::min(low[lane], 0.0F);
      const float top = std::max(high[lane], 0.0F);
      const float scale = grids.scale[lane] = snap_scale((top - bottom) / spanned, lane);
      const float zero = scale > 0 ? std::floor((steps - (bottom + top) / scale) / 2) : 0;
      grids.offset[lane] = -scale * std::clamp(zero + static_cast<float>(at % 2), 0.0F, steps);
    }
    try_grids(group, grids);
  }
}

// A scale may be negative, so that either end of a lopsided ladder takes the greatest magnitude.
void GridSearch::try_extremes(const GroupProblem& group) {
  const auto [low, high] = extremes_of(group);
  const std::vector<float>& levels = ladder_.levels;
  const int reaches = count_reaches(scheme_);
  const auto try_end = [&](float end, float step) {
    GroupGrids grids;
    for (int at = 0; at < reaches; ++at) {
      const float reach = kReach * static_cast<float>(2 * at + 1 - reaches) / (reaches - 1);
      for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
        grids.scale[lane] =
            snap_scale(larger_of(low[lane], high[lane]) / (end + reach * step), lane);
      }
      try_grids(group, grids);
    }
  };
  try_end(levels.back(), levels.back() - levels.end()[-2]);
  if (levels.front() != -levels.back()) try_end(levels.front(), levels.front() - levels[1]);
}

void GridSearch::try_neighbours(const GroupProblem& group) {
  const std::vector<float>& levels = ladder_.levels;
  const float share = kNudge * (levels.back() - levels.end()[-2]) / levels.back();
  const GroupGrids middle = best_;
  const auto try_moved = [&](float scale_moves, float offset_moves) {
    GroupGrids grids;
    for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
      const float scale = middle.scale[lane];
      const bool is_coarse = scheme_.has_multiples();
      const float scale_unit = is_coarse ? factors_->scale[lane] : scale * share / 3;
      const float offset_unit = is_coarse ? factors_->offset[lane] : scale * kNudge;
      grids.scale[lane] = snap_scale(scale + scale_moves * scale_unit, lane);
      grids.offset[lane] = snap_offset(middle.offset[lane] + offset_moves * offset_unit, lane);
    }
    try_grids(group, grids);
  };
  for (const float move : {-1.0F, 1.0F}) {
    try_moved(move, 0);
    try_moved(2 * move, 0);
    if (!scheme_.has_offsets()) continue;
    for (const float scale_move : {-1.0F, 0.0F, 1.0F}) try_moved(scale_move, move);
  }
}

void GridSearch::try_grids(const GroupProblem& group, const GroupGrids& grids) {
  const Lanes errors = round_group(group, ladder_, grids, levels_.data(), scratch_.data());
  for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
    const bool is_better = errors[lane] < least_error_[lane];
    least_error_[lane] = is_better ? errors[lane] : least_error_[lane];
    best_.scale[lane] = is_better ? grids.scale[lane] : best_.scale[lane];
    best_.offset[lane] = is_better ? grids.offset[lane] : best_.offset[lane];
  }
}

float GridSearch::snap(float wanted, float factor) const {
  if (!scheme_.has_multiples()) return storable_factor(scheme_.factor_type, wanted);
  if (factor == 0) return 0;
  if (scheme_.has_float_multiples) {
    return factor * scalar::Float8::from(std::abs(wanted / factor)).value();
  }
  const auto [lowest, highest] = scheme_.multiples;
  return factor * std::rint(std::clamp(wanted / factor, static_cast<float>(lowest),
                                       static_cast<float>(highest)));
}

float GridSearch::snap_scale(float wanted, size_t lane) const {
  return factors_ == nullptr ? wanted : snap(wanted, factors_->scale[lane]);
}

float GridSearch::snap_offset(float wanted, size_t lane) const {
  if (!scheme_.has_offsets()) return 0;
  const auto sign = static_cast<float>(scheme_.offset_sign);
  return factors_ == nullptr ? wanted : snap(wanted, sign * factors_->offset[lane]);
}

}  // namespace wring
