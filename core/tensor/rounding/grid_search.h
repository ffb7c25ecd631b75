// Finds a group's scale and offset by rounding it on many grids, with its error feedback, and
// keeping the grid of least error. Include it within a namespace that has a `Real`, as
// vector_real.h's or rounding_body.h's; so it has no guard.

struct Grid {
  Real scale = 0.0F;
  Real offset = 0.0F;
};

// Some columns of a strip, whose later columns have been rounded.
struct Group {
  const Real* targets;    // what the weights would best be if they were not rounded
  const float* pivots;    // null if the columns are independent
  const float* coupling;  // from the group's first column to itself
  int stride;             // of its rows
};

WRING_HOST_DEVICE inline Real bounded(Real x, Real low, Real high) {
  return lesser(greater(x, low), high);
}

WRING_HOST_DEVICE inline Real larger_of(Real a, Real b) {
  return choose(magnitude(b) < magnitude(a), a, b);
}

// To a float whose spacing is `step` times its power of two, and at least `least`.
WRING_HOST_DEVICE inline Real narrowed(Real x, float step, float least) {
  const Real spacing = greater(power_below(x) * step, least);
  return nearest_integer(x / spacing) * spacing;
}

// As storable_factor().
WRING_HOST_DEVICE inline Real storable(FactorType type, Real x) {
  if (type == FactorType::kPowerOfTwo) {
    return narrowed(bounded(magnitude(x), 0x1p-126F, 0x1p120F), 1, 0);
  }
  if (type == FactorType::kEitherHalf) {
    x = narrowed(bounded(x, -65280.0F, 65280.0F), 0x1p-7F, 0x1p-126F);
  }
  return narrowed(bounded(x, -65504.0F, 65504.0F), 0x1p-10F, 0x1p-24F);
}

class Ladder {
 public:
  WRING_HOST_DEVICE explicit Ladder(const StripJob& job)
      : levels_(job.levels), count_(job.rules.rungs), is_even_(job.rules.is_even) {}

  // A negative rung counts from the top.
  WRING_HOST_DEVICE float level(int rung) const { return levels_[rung < 0 ? count_ + rung : rung]; }

  WRING_HOST_DEVICE Real nearest(Real x) const {
    constexpr int kMostCompared = 16;
    if (is_even_) return bounded(nearest_integer(x), level(0), level(-1));
    if (count_ > kMostCompared) return look_up(levels_, rung_of(x));
    Real found = level(0);
    for (int rung = 1; rung < count_; ++rung) {
      found = choose(Real(levels_[count_ + rung]) < x, levels_[rung], found);
    }
    return found;
  }

  // Of the nearest level; for an even ladder, `x` must be one.
  WRING_HOST_DEVICE Real rung_of(Real x) const {
    if (is_even_) return x - level(0);
    Real rung = 0.0F;
    for (int step = count_ > 16 ? 128 : 8; step > 0; step /= 2) {
      const Real next = lesser(rung + static_cast<float>(step), static_cast<float>(count_ - 1));
      rung = choose(look_up(levels_ + count_, next) < x, next, rung);
    }
    return rung;
  }

 private:
  const float* levels_;
  int count_;
  bool is_even_;
};

class GridSearch {
 public:
  WRING_HOST_DEVICE explicit GridSearch(const StripJob& job) : rules_(job.rules), ladder_(job) {}

  // For rules with multiples: the least factors that serve this group, and are no less than
  // `factors`. They are not yet storable.
  WRING_HOST_DEVICE Grid widen_factors(const Group& group, const Grid& factors) {
    begin(nullptr);
    rules_.offset_sign != 0 ? try_ranges(group) : try_extremes(group);
    const float most = -rules_.least_multiple > rules_.greatest_multiple ? rules_.least_multiple
                                                                         : rules_.greatest_multiple;
    return {larger_of(best_.scale / most, factors.scale),
            greater(best_.offset * rules_.offset_sign / most, factors.offset)};
  }

  WRING_HOST_DEVICE Grid settle_factors(const Grid& factors) const {
    return {storable(rules_.factor_type, factors.scale),
            storable(rules_.factor_type, factors.offset)};
  }

  // A grid that can be stored: with `factors`, if the rules have multiples or share those. `levels`
  // receives what it rounds the group to.
  WRING_HOST_DEVICE Grid search(const Group& group, const Grid& factors, Real* levels) {
    begin(&factors);
    if (rules_.is_shared && !rules_.has_multiples) {
      best_ = factors;
    } else if (rules_.has_zero_points) {
      try_zero_points(group);
    } else {
      rules_.offset_sign != 0 ? try_ranges(group) : try_extremes(group);
      if (rules_.factor_type != FactorType::kPowerOfTwo && !rules_.has_float_multiples) {
        try_neighbours(group);
      }
    }
    round_group(group, best_, levels);
    return best_;
  }

 private:
  // A group's greatest magnitude is put up to this many steps inside or beyond an end of the
  // ladder.
  static constexpr float kReach = 1.25F;
  // With offsets, each end of a group's range is cut by one of so many amounts, this far apart.
  static constexpr int kCuts = 5;
  static constexpr float kStepsOfCut = 0.25F;
  static constexpr float kNudge = 0.1F;  // of a step, at the ladder's end
  // Each column waits for the one after it, so the errors of those further on reach several at
  // once.
  static constexpr int kColumnsAtOnce = 4;

  struct Extremes {
    Real low;
    Real high;
  };

  WRING_HOST_DEVICE void begin(const Grid* factors) {
    factors_ = factors;
    best_ = {};
    least_error_ = HUGE_VALF;
  }

  // From the last column to the first, gives each the level that makes its miss least. Returns the
  // group's error. `levels` may be null.
  WRING_HOST_DEVICE Real round_group(const Group& group, const Grid grid, Real* levels) {
    const Ladder ladder = ladder_;
    const auto [targets, pivots, coupling, stride] = group;
    const Real inverse = choose(grid.scale == 0.0F, 0.0F, Real(1.0F) / grid.scale);
    const int coupled_end = pivots != nullptr ? rules_.group : 0;
    Real total = 0.0F;
    for (int first = rules_.group; (first -= kColumnsAtOnce) >= 0;) {
      Real aims[kColumnsAtOnce];
      WRING_UNROLLED for (int k = 0; k < kColumnsAtOnce; ++k) aims[k] = targets[first + k];
      for (int j = coupled_end - 1; j >= first + kColumnsAtOnce; --j) {
        WRING_UNROLLED for (int k = 0; k < kColumnsAtOnce; ++k) {
          aims[k] = multiply_add(coupling[(first + k) * stride + j], errors_[j], aims[k]);
        }
      }
      WRING_UNROLLED for (int j = kColumnsAtOnce - 1; j >= 0; --j) {
        const Real level = ladder.nearest((aims[j] - grid.offset) * inverse);
        const Real rounded = multiply_add(level, grid.scale, grid.offset);
        Real miss = aims[j] - rounded;
        if (levels != nullptr) levels[first + j] = level;
        if (pivots != nullptr) {
          const Real error = errors_[first + j] = targets[first + j] - rounded;
          WRING_UNROLLED for (int k = 0; k < j; ++k) {
            aims[k] = multiply_add(coupling[(first + k) * stride + first + j], error, aims[k]);
          }
          miss = miss * pivots[first + j];
        }
        total = multiply_add(miss, miss, total);
      }
    }
    return total;
  }

  WRING_HOST_DEVICE void try_grid(const Group& group, const Grid& grid) {
    const Real error = round_group(group, grid, nullptr);
    const auto is_better = error < least_error_;
    least_error_ = choose(is_better, error, least_error_);
    best_ = {choose(is_better, grid.scale, best_.scale),
             choose(is_better, grid.offset, best_.offset)};
  }

  WRING_HOST_DEVICE Extremes extremes_of(const Group& group) const {
    Extremes found{group.targets[0], group.targets[0]};
    for (int k = 1; k < rules_.group; ++k) {
      found = {lesser(found.low, group.targets[k]), greater(found.high, group.targets[k])};
    }
    return found;
  }

  WRING_HOST_DEVICE void try_ranges(const Group& group) {
    auto [low, high] = extremes_of(group);
    if (rules_.offset_sign < 0) low = lesser(low, 0.0F);  // such multiples only subtract
    const float steps = ladder_.level(-1);
    const Real cut = (high - low) * (kStepsOfCut / steps);
    for (int below = -1; below < kCuts - 1; ++below) {
      const Real offset = snap_offset(low + cut * static_cast<float>(below));
      for (int above = -1; above < kCuts - 1; ++above) {
        const Real top = high - cut * static_cast<float>(above);
        try_grid(group, {snap_scale(greater(top - offset, 0.0F) / steps), offset});
      }
    }
  }

  // The range's middle falls between two zero points, and both are tried.
  WRING_HOST_DEVICE void try_zero_points(const Group& group) {
    const auto [low, high] = extremes_of(group);
    const Real bottom = lesser(low, 0.0F);
    const Real top = greater(high, 0.0F);
    const float steps = ladder_.level(-1);
    for (int reach = 0; reach < rules_.reaches; ++reach) {
      const float spanned = steps + kReach * (3.0F * reach / (rules_.reaches - 1) - 1);
      const Real scale = snap_scale((top - bottom) / spanned);
      const Real zero = choose(Real(0.0F) < scale,
                               integer_below((Real(steps) - (bottom + top) / scale) * 0.5F), 0.0F);
      for (int above = 0; above < 2; ++above) {
        const Real point = bounded(zero + static_cast<float>(above), 0.0F, steps);
        try_grid(group, {scale, scale * point * -1.0F});
      }
    }
  }

  WRING_HOST_DEVICE void try_end(const Group& group, Real greatest, float end, float step) {
    for (int at = 0; at < rules_.reaches; ++at) {
      const float reach = kReach * (2 * at + 1 - rules_.reaches) / (rules_.reaches - 1);
      try_grid(group, {snap_scale(greatest / (end + reach * step))});
    }
  }

  // A scale may be negative, so that either end of a lopsided ladder takes the greatest magnitude.
  WRING_HOST_DEVICE void try_extremes(const Group& group) {
    const auto [low, high] = extremes_of(group);
    const float bottom = ladder_.level(0);
    const float top = ladder_.level(-1);
    try_end(group, larger_of(low, high), top, top - ladder_.level(-2));
    if (bottom != -top) try_end(group, larger_of(low, high), bottom, bottom - ladder_.level(1));
  }

  WRING_HOST_DEVICE void try_neighbours(const Group& group) {
    const float share = kNudge * (ladder_.level(-1) - ladder_.level(-2)) / ladder_.level(-1);
    const Grid middle = best_;
    const Grid unit =
        rules_.has_multiples ? *factors_ : Grid{middle.scale * (share / 3), middle.scale * kNudge};
    for (int sign = -1; sign <= 1; sign += 2) {
      try_moved(group, middle, unit, sign, 0);
      try_moved(group, middle, unit, 2 * sign, 0);
      for (int move = -1; rules_.offset_sign != 0 && move <= 1; ++move) {
        try_moved(group, middle, unit, move, sign);
      }
    }
  }

  WRING_HOST_DEVICE void try_moved(const Group& group, const Grid& from, const Grid& unit,
                                   float scale_moves, float offset_moves) {
    try_grid(group, {snap_scale(from.scale + unit.scale * scale_moves),
                     snap_offset(from.offset + unit.offset * offset_moves)});
  }

  WRING_HOST_DEVICE Real snap(Real wanted, Real factor) const {
    if (!rules_.has_multiples) return storable(rules_.factor_type, wanted);
    const Real exact = wanted / factor;
    const Real multiple =
        rules_.has_float_multiples
            ? narrowed(lesser(magnitude(exact), 448.0F), 0x1p-3F, 0x1p-9F)
            : nearest_integer(bounded(exact, rules_.least_multiple, rules_.greatest_multiple));
    return choose(factor == 0.0F, 0.0F, factor * multiple);
  }

  WRING_HOST_DEVICE Real snap_scale(Real wanted) const {
    return factors_ == nullptr ? wanted : snap(wanted, factors_->scale);
  }

  WRING_HOST_DEVICE Real snap_offset(Real wanted) const {
    if (rules_.offset_sign == 0) return 0.0F;
    return factors_ == nullptr ? wanted : snap(wanted, factors_->offset * rules_.offset_sign);
  }

  Grid best_;
  Real least_error_ = 0.0F;
  Real errors_[kLongestGroup];
  const Grid* factors_ = nullptr;  // null while any grid will do
  GridRules rules_;
  Ladder ladder_;
};
