// Rounds a strip from its last column to its first, for the outputs of one `Real`. A group's grid
// is chosen when its turn comes, for the weights as feedback has left them. Include it after
// grid_search.h, in the same way.

// `Search` has the public functions of GridSearch.
template <typename Search>
class StripRounder {
 public:
  WRING_HOST_DEVICE StripRounder(const StripJob& job, Search& search, int64_t first_output)
      : job_(job), search_(search), output_(first_output) {}

  WRING_HOST_DEVICE void run() {
    for (int k = 0; has_feedback() && k < job_.columns; ++k) {
      store_real(load_real(at(job_.owed, k)) / job_.pivots[k], at(job_.owed, k));
    }
    for (int first = job_.columns; (first -= job_.rules.block) >= 0;) round_block(first);
  }

 private:
  WRING_HOST_DEVICE bool has_feedback() const { return job_.pivots != nullptr; }

  template <typename Element>
  WRING_HOST_DEVICE Element* at(Element* rows, int row) const {
    return rows + row * job_.outputs + output_;
  }

  // Of the columns from `first`, of which aim() has made targets from `aimed` on.
  WRING_HOST_DEVICE Group group_at(int first, int aimed) const {
    if (!has_feedback()) return {targets_ + (first - aimed), nullptr, nullptr, 0};
    return {targets_ + (first - aimed), job_.pivots + first,
            job_.coupling + first * job_.columns + first, job_.columns};
  }

  // Finds the targets of the columns from `first` to `end`; those after them are rounded.
  WRING_HOST_DEVICE void aim(int first, int end) {
    for (int k = end - 1; k >= first; --k) {
      Real target = load_real(at(job_.weights, k));
      if (has_feedback()) {
        const float* coupling = job_.coupling + k * job_.columns;
        Real odd = 0.0F;
        Real even = 0.0F;
        int j = end - 1;
        for (; j > k + 1; j -= 2) {
          odd = multiply_add(coupling[j], moves_[j - first], odd);
          even = multiply_add(coupling[j - 1], moves_[j - 1 - first], even);
        }
        if (j > k) odd = multiply_add(coupling[j], moves_[j - first], odd);
        moves_[k - first] = load_real(at(job_.owed, k)) - (odd + even);
        target = target + moves_[k - first];
      }
      targets_[k - first] = target;
    }
  }

  WRING_HOST_DEVICE Grid find_factors(int first) {
    const GridRules& rules = job_.rules;
    if (rules.is_shared) return {load_real(at(job_.shared, first / rules.block))};
    Grid factors;
    if (!rules.has_multiples) return factors;
    aim(first, first + rules.block);
    for (int start = first; start < first + rules.block; start += rules.group) {
      factors = search_.widen_factors(group_at(start, first), factors);
    }
    return search_.settle_factors(factors);
  }

  WRING_HOST_DEVICE void round_block(int first) {
    const GridRules& rules = job_.rules;
    const Grid factors = find_factors(first);
    Real* levels = moves_;
    for (int start = first + rules.block; (start -= rules.group) >= first;) {
      aim(start, start + rules.group);
      const Grid grid = search_.search(group_at(start, start), factors, levels);
      keep_grid(start / rules.group, grid, rules.has_multiples ? factors : grid);
      keep_levels(start, grid, levels);
    }
  }

  WRING_HOST_DEVICE void keep_grid(int group, const Grid& grid, const Grid& factors) const {
    const int groups = job_.columns / job_.rules.group;
    store_real(grid.scale, at(job_.grids, kScalePart * groups + group));
    store_real(grid.offset, at(job_.grids, kOffsetPart * groups + group));
    store_real(factors.scale, at(job_.grids, kFactorPart * groups + group));
    store_real(factors.offset, at(job_.grids, kOffsetFactorPart * groups + group));
  }

  // Passes their errors on to the columns before them, and spoils `levels`.
  WRING_HOST_DEVICE void keep_levels(int start, const Grid& grid, Real* levels) const {
    constexpr int kAtOnce = 4;
    const Ladder ladder(job_);
    const int count = job_.rules.group;
    Real* errors = levels;
    for (int j = 0; j < count; ++j) {
      store_byte(ladder.rung_of(levels[j]), at(job_.rungs, start + j));
      errors[j] = load_real(at(job_.weights, start + j)) - (grid.scale * levels[j] + grid.offset);
      store_real(errors[j], at(job_.errors, start + j));
    }
    for (int first = 0; has_feedback() && first < start; first += kAtOnce) {
      const float* coupling = job_.coupling + first * job_.columns + start;
      Real owed[kAtOnce];
      WRING_UNROLLED for (int k = 0; k < kAtOnce; ++k) owed[k] =
          load_real(at(job_.owed, first + k));
      for (int j = 0; j < count; ++j) {
        WRING_UNROLLED for (int k = 0; k < kAtOnce; ++k) {
          owed[k] = multiply_add(coupling[k * job_.columns + j], errors[j], owed[k]);
        }
      }
      WRING_UNROLLED for (int k = 0; k < kAtOnce; ++k)
          store_real(owed[k], at(job_.owed, first + k));
    }
  }

  Real targets_[kLongestBlock];
  Real moves_[kLongestBlock];  // from the weights to the targets
  const StripJob& job_;
  Search& search_;
  int64_t output_;
};
