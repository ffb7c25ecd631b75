#include "quant/pack/block_solver.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <ranges>

#include "core/base/arithmetic.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/pack/codebook_search.h"
#include "quant/pack/shared_factors.h"

namespace wring {
namespace {

// The levels that a weight may be given.
struct LevelLadder {
  explicit LevelLadder(const BlockScheme& scheme) {
    std::map<float, uint8_t> sorted;
    for (size_t code = 0; code < scheme.levels.size(); ++code) {
      if (std::isnan(scheme.levels[code])) continue;
      sorted.emplace(scheme.levels[code], static_cast<uint8_t>(code));
    }
    if (scheme.shuns_lowest) sorted.erase(sorted.begin());
    for (const auto& [level, code] : sorted) {
      codes.at(levels.size()) = code;
      levels.push_back(level);
    }
  }

  // As a Strip takes them.
  Tensor with_borders() const {
    std::vector<float> both = levels;
    for (size_t rung = 0; rung < levels.size(); ++rung) {
      both.push_back((levels[rung > 0 ? rung - 1 : 0] + levels[rung]) / 2);
    }
    return Tensor::of({2, std::ssize(levels)}, both);
  }

  std::vector<float> levels;         // ascending
  std::array<uint8_t, 256> codes{};  // by rung
};

int count_reaches(const BlockScheme& scheme) {
  if (scheme.factor_type == FactorType::kPowerOfTwo) return 3;
  if (scheme.has_float_multiples) return 13;  // its scales are too coarse for more
  return scheme.code_bits() > 5 ? 7 : 17;
}

GridRules rules_of(const BlockScheme& scheme, const LevelLadder& ladder) {
  const auto leaves_gap = [](float level, float next) { return next != level + 1; };
  return {.group = static_cast<int>(scheme.group),
          .block = static_cast<int>(scheme.block),
          .factor_type = scheme.factor_type,
          .least_multiple = static_cast<float>(scheme.multiples.lowest),
          .greatest_multiple = static_cast<float>(scheme.multiples.highest),
          .offset_sign = static_cast<float>(scheme.offset_sign),
          .has_multiples = scheme.has_multiples(),
          .has_float_multiples = scheme.has_float_multiples,
          .has_zero_points = scheme.has_zero_points,
          .is_shared = scheme.shared.has_value(),
          .reaches = count_reaches(scheme),
          .rungs = static_cast<int>(ladder.levels.size()),
          .is_even = std::ranges::adjacent_find(ladder.levels, leaves_gap) == ladder.levels.end()};
}

// A float32, row-major copy of [any, outputs], with zeros up to a whole number of kOutputsAtOnce.
Tensor in_whole_lanes(const Tensor& x, Device& device) {
  const Shape shape{x.dim(0), round_up(x.dim(1), kOutputsAtOnce)};
  Tensor padded = shape == x.shape() ? Tensor::empty(shape, DType::kFloat32, device)
                                     : full(shape, 0, DType::kFloat32, device);
  assign(slice(padded, 1, 0, x.dim(1)), x);
  return padded;
}

// Rounds a matrix strip by strip. Its columns are the rows of what it is given, in `order`.
class RowRounder {
 public:
  RowRounder(const Tensor& weights, const BlockScheme& scheme, const Tensor& shared,
             const std::vector<int64_t>& order, Device& device)
      : scheme_(scheme),
        ladder_(scheme),
        rules_(rules_of(scheme, ladder_)),
        order_(order),
        outputs_(weights.dim(0)),
        levels_(to_device(ladder_.with_borders(), device)) {
    const auto turned = [&](const Tensor& x) {
      return in_whole_lanes(swap_axes(cast(to_device(x, device), DType::kFloat32), 0, 1), device);
    };
    weights_ = turned(weights);
    if (!std::ranges::is_sorted(order)) weights_ = row_major(take(weights_, Tensor::of(order), 0));
    if (!scheme.shared) return;
    std::vector<int64_t> blocks(order.size() / scheme.block);
    for (size_t at = 0; at < blocks.size(); ++at)
      blocks[at] = order[at * scheme.block] / scheme.block;
    const Tensor factors = shared.defined() ? shared : fit_shared_factors(weights, scheme);
    shared_ = row_major(take(turned(factors), Tensor::of(blocks), 0));
  }

  const Shape& shape() const { return weights_.shape(); }

  // `strip` has any feedback. Returns the errors.
  Tensor round(int64_t first, int64_t count, Strip strip) {
    Device& device = weights_.device();
    const int64_t lanes = weights_.dim(1);
    strip.levels = levels_;
    strip.weights = slice(weights_, 0, first, count);
    if (scheme_.shared)
      strip.shared = slice(shared_, 0, first / scheme_.block, count / scheme_.block);
    strip.errors = Tensor::empty({count, lanes}, DType::kFloat32, device);
    strip.rungs = Tensor::empty({count, lanes}, DType::kUInt8, device);
    strip.grids =
        Tensor::empty({kGridParts, count / scheme_.group, lanes}, DType::kFloat32, device);
    if (scheme_.codebook != nullptr) {
      round_strip_to_codebook(rules_, scheme_, strip);
    } else {
      round_strip(rules_, strip);
    }
    error_ = error_ + cast(sum_of_squares(strip.errors), DType::kFloat64);
    energy_ = energy_ + cast(sum_of_squares(strip.weights), DType::kFloat64);
    finished_.push_back({first, strip.rungs, strip.grids});
    return strip.errors;
  }

  RoundedRows finish() && {
    BlockCodes coded = BlockCodes::of_size(scheme_, outputs_, std::ssize(order_));
    coded.codes = Tensor::empty({outputs_, std::ssize(order_)}, DType::kUInt8);
    for (const auto& [first, rungs, grids] : finished_) {
      keep_codes(first, to_device(rungs, host()), coded);
      keep_grids(first, to_device(grids, host()), coded);
    }
    return {std::move(coded), error_.item<double>(), energy_.item<double>()};
  }

 private:
  struct Finished {
    int64_t first;
    Tensor rungs;
    Tensor grids;
  };

  void keep_codes(int64_t first, const Tensor& rungs, BlockCodes& coded) const {
    const int64_t count = rungs.dim(0);
    const int64_t lanes = rungs.dim(1);
    const int64_t* columns = order_.data() + first;
    const std::array<uint8_t, 256> codes = ladder_.codes;
    uint8_t* row = coded.codes.mutable_values<uint8_t>().data();
    const uint8_t* own = rungs.values<uint8_t>().data();
    for (int64_t output = outputs_; output-- > 0; row += order_.size(), ++own) {
      for (int64_t k = 0; k < count; ++k) row[columns[k]] = codes[own[k * lanes]];
    }
  }

  float multiple_of(float value, float unit) const {
    if (unit == 0) return static_cast<float>(std::max<int64_t>(scheme_.multiples.lowest, 0));
    return scheme_.has_float_multiples ? value / unit : std::rint(value / unit);
  }

  void keep_grids(int64_t first, const Tensor& grids, BlockCodes& coded) const {
    const int64_t groups = grids.dim(1);
    const int64_t lanes = grids.dim(2);
    const float* all = grids.values<float>().data();
    const auto keep = [&](Tensor& kept, int64_t share, const auto& value_of) {
      float* values = kept.mutable_values<float>().data();
      const int64_t length = kept.dim(1);
      for (int64_t group = 0; group < groups; group += share / scheme_.group) {
        const int64_t place = order_[first + group * scheme_.group] / share;
        for (int64_t output = 0; output < outputs_; ++output) {
          values[output * length + place] = value_of(
              [&](GridPart part) { return all[(part * groups + group) * lanes + output]; });
        }
      }
    };
    keep(coded.factors, scheme_.block, [](const auto& grid) { return grid(kFactorPart); });
    if (scheme_.has_multiples()) {
      keep(coded.multiples, scheme_.group,
           [&](const auto& grid) { return multiple_of(grid(kScalePart), grid(kFactorPart)); });
    }
    if (!scheme_.has_offsets()) return;
    const GridPart unit = scheme_.has_zero_points ? kFactorPart : kOffsetFactorPart;
    keep(coded.offset_factors, scheme_.block, [&](const auto& grid) { return grid(unit); });
    if (!scheme_.has_zero_points && !scheme_.has_multiples()) return;
    keep(coded.offset_multiples, scheme_.group, [&](const auto& grid) {
      return multiple_of(rules_.offset_sign * grid(kOffsetPart), grid(unit));
    });
  }

  const BlockScheme& scheme_;
  LevelLadder ladder_;
  GridRules rules_;
  const std::vector<int64_t>& order_;
  int64_t outputs_;
  Tensor levels_;
  Tensor weights_;
  Tensor shared_;
  Tensor error_ = Tensor::scalar(0.0);
  Tensor energy_ = Tensor::scalar(0.0);
  std::vector<Finished> finished_;
};

}  // namespace

RoundedRows round_blocks(const Tensor& weights, const BlockScheme& scheme, const Tensor& shared,
                         Device& device) {
  const int64_t columns = weights.dim(1);
  std::vector<int64_t> order(columns);
  std::iota(order.begin(), order.end(), 0);
  RowRounder rounder(weights, scheme, shared, order, device);
  for (int64_t first = 0; first < columns; first += kLongestBlock) {
    rounder.round(first, std::min<int64_t>(kLongestBlock, columns - first), {});
  }
  return std::move(rounder).finish();
}

RoundedRows solve_blocks(const Tensor& weights, const StripFactor& factor, const Tensor& owed,
                         const BlockScheme& scheme, const Tensor& shared) {
  Device& device = factor.strips.front().pivots.device();
  RowRounder rounder(weights, scheme, shared, factor.order, device);
  const Tensor debts = owed.defined() ? in_whole_lanes(owed, device)
                                      : full(rounder.shape(), 0, DType::kFloat32, device);
  for (const FactorStrip& strip : std::views::reverse(factor.strips)) {
    const Tensor errors = rounder.round(strip.first(), strip.height(),
                                        {.pivots = strip.pivots,
                                         .coupling = strip.coupling,
                                         .owed = slice(debts, 0, strip.first(), strip.height())});
    add_product(slice(debts, 0, 0, strip.first()), swap_axes(strip.before, 0, 1), errors,
                factor.precision);
  }
  return std::move(rounder).finish();
}

RoundedRows solve_blocks(const Reconstruction& problem, const BlockScheme& scheme) {
  const StripFactor factor = factor_in_strips(squeeze(problem.curvature(), 0), scheme);
  const Tensor slope = swap_axes(squeeze(problem.slope(), 0), 0, 1);
  const Tensor owed = row_major(take(slope, Tensor::of(factor.order), 0));
  solve_in_place(factor, owed);
  return solve_blocks(squeeze(problem.weights(), 0), factor, owed, scheme);
}

}  // namespace wring
