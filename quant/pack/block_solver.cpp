#include "quant/pack/block_solver.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/tensor/layout.h"
#include "core/tensor/linear_algebra.h"
#include "core/tensor/math.h"
#include "quant/pack/codebook_search.h"
#include "quant/pack/grid_search.h"
#include "quant/pack/shared_factors.h"
#include "quant/round/error_feedback.h"

namespace wring {
namespace {

// The columns by rising importance, with each group and each block kept whole. Those that a
// codebook ties together keep their own order too.
std::vector<int64_t> order_columns(const std::vector<float>& importance,
                                   const BlockScheme& scheme) {
  const auto peaks = [&](int64_t length) {
    std::vector<float> found(importance.size() / length);
    for (size_t at = 0; at < importance.size(); ++at) {
      found[at / length] = std::max(found[at / length], importance[at]);
    }
    return found;
  };
  const std::vector<float> of_blocks = peaks(scheme.block);
  const std::vector<float> of_groups = peaks(scheme.group);
  const int64_t tied = scheme.codebook != nullptr ? scheme.codebook->span() : 1;
  const std::vector<float> of_spans = peaks(tied);
  std::vector<int64_t> order(importance.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t column) {
    const int64_t block = column / scheme.block;
    const int64_t group = column / scheme.group;
    return std::tuple(of_blocks[block], block, of_groups[group], group, of_spans[column / tied],
                      column);
  });
  return order;
}

Tensor in_order(const Tensor& symmetric, const std::vector<int64_t>& order) {
  Tensor ordered = Tensor::empty(symmetric.shape(), DType::kFloat32);
  float* out = ordered.mutable_values<float>().data();
  for (const int64_t row : order) {
    const float* values = symmetric.values<float>().data() + row * order.size();
    for (const int64_t column : order) *out++ = values[column];
  }
  return ordered;
}

void add_scaled(Lanes& sum, float factor, const Lanes& term) {
  const Lanes own = term;  // which cannot overlap the sum, so the loop is vectorized
  for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) sum[lane] += factor * own[lane];
}

// Rounds one block of columns at a time, in tiles of a few outputs. With no `lower` in the
// feedback, the columns are independent, and alike.
template <typename Search>
class BlockRounder {
 public:
  // order[k] is the column of the matrix that is row k of the feedback.
  BlockRounder(const BlockScheme& scheme, const Tensor& shared, ErrorFeedback& feedback,
               std::vector<int64_t> order)
      : scheme_(scheme),
        feedback_(feedback),
        order_(std::move(order)),
        outputs_(feedback.aims.dim(1)),
        coded_(BlockCodes::of_size(scheme, outputs_, std::ssize(order_))),
        search_(scheme),
        groups_(scheme.block / scheme.group),
        weights_(scheme.block),
        owed_(scheme.block),
        moves_(scheme.block) {
    if (scheme.shared) assign(coded_.factors, shared);
  }

  void round(int64_t first) {
    first_ = first;
    describe_groups();
    for (output_ = 0; output_ < outputs_; output_ += kOutputsAtOnce) round_tile();
  }

  BlockCodes take_codes() && { return std::move(coded_); }

 private:
  bool has_feedback() const { return feedback_.lower.defined(); }
  int64_t lanes() const { return std::min<int64_t>(kOutputsAtOnce, outputs_ - output_); }
  // Here and below, columns count from the block's first.
  float lower(int64_t row, int64_t column) const { return lower_[row * scheme_.block + column]; }

  void describe_groups() {
    const int64_t length = scheme_.group;
    if (has_feedback()) {
      lower_ = slice(slice(feedback_.lower, 0, first_, scheme_.block), 1, first_, scheme_.block)
                   .to_vector<float>();
    }
    for (int64_t start = 0; start < scheme_.block; start += length) {
      GroupProblem& group = groups_[start / length];
      group.targets.resize(length);
      group.importance.assign(length, 1);
      if (!has_feedback()) continue;
      group.coupling.resize(length * length);
      for (int64_t k = 0; k < length; ++k) {
        const float pivot = lower(start + k, start + k);
        group.importance[k] = pivot * pivot;
        for (int64_t j = k + 1; j < length; ++j) {
          group.coupling[k * length + j] = lower(start + j, start + k) / pivot;
        }
      }
    }
  }

  void read_tile(const Tensor& all, std::vector<Lanes>& tile) const {
    const float* values = all.values<float>().data() + first_ * outputs_ + output_;
    for (Lanes& column : tile) {
      column.fill(0);
      std::copy_n(values, lanes(), column.begin());
      values += outputs_;
    }
  }

  // The targets of some groups: what their weights would best be if they were not rounded.
  void aim(int64_t start, int64_t end) {
    for (int64_t k = end; k-- > start;) {
      Lanes& target = groups_[k / scheme_.group].targets[k % scheme_.group] = weights_[k];
      if (!has_feedback()) continue;
      Lanes rest = owed_[k];
      for (int64_t j = k + 1; j < end; ++j) add_scaled(rest, -lower(j, k), moves_[j]);
      moves_[k].fill(0);
      add_scaled(moves_[k], 1 / lower(k, k), rest);
      add_scaled(target, 1, moves_[k]);
    }
  }

  Lanes shared_factors() const {
    const int64_t blocks = coded_.factors.dim(1);
    const float* all = coded_.factors.values<float>().data() + order_[first_] / scheme_.block;
    Lanes own{};
    for (int64_t lane = 0; lane < lanes(); ++lane) own[lane] = all[(output_ + lane) * blocks];
    return own;
  }

  void round_tile() {
    read_tile(feedback_.aims, weights_);
    if (has_feedback()) read_tile(feedback_.owed, owed_);
    GroupGrids factors;
    if (scheme_.shared) {
      factors.scale = shared_factors();
    } else if (scheme_.has_multiples()) {
      aim(0, scheme_.block);
      factors = search_.fit_factors(groups_);
    }
    for (int64_t start = scheme_.block; (start -= scheme_.group) >= 0;) {
      aim(start, start + scheme_.group);
      const GroupGrids grids = search_.search(groups_[start / scheme_.group], factors);
      keep_grids(order_[first_ + start], grids, scheme_.has_multiples() ? factors : grids);
      keep_codes(start);
      if (has_feedback()) pass_errors_on(start, grids);
    }
  }

  void keep_grids(int64_t column, const GroupGrids& grids, const GroupGrids& factors) {
    const auto keep = [&](Tensor& all, int64_t share, const Lanes& values) {
      const int64_t row_length = all.dim(1);
      float* out = all.mutable_values<float>().data() + output_ * row_length + column / share;
      for (int64_t lane = 0; lane < lanes(); ++lane) out[lane * row_length] = values[lane];
    };
    const auto multiples = [&](Lanes values, const Lanes& units, float sign) {
      const auto idle = static_cast<float>(std::max<int64_t>(scheme_.multiples.lowest, 0));
      for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
        const float exact = units[lane] == 0 ? idle : sign * values[lane] / units[lane];
        values[lane] = scheme_.has_float_multiples ? exact : std::rint(exact);
      }
      return values;
    };
    keep(coded_.factors, scheme_.block, factors.scale);
    keep(coded_.offset_factors, scheme_.block,
         scheme_.has_zero_points ? factors.scale : factors.offset);
    if (scheme_.has_zero_points) {
      keep(coded_.offset_multiples, scheme_.group, multiples(grids.offset, grids.scale, -1));
    }
    if (!scheme_.has_multiples()) return;
    keep(coded_.multiples, scheme_.group, multiples(grids.scale, factors.scale, 1));
    keep(coded_.offset_multiples, scheme_.group,
         multiples(grids.offset, factors.offset, static_cast<float>(scheme_.offset_sign)));
  }

  void keep_codes(int64_t start) {
    const int64_t* columns = order_.data() + first_ + start;
    uint8_t* codes = coded_.codes.mutable_values<uint8_t>().data() + output_ * order_.size();
    for (int64_t lane = 0; lane < lanes(); ++lane, codes += order_.size()) {
      for (int64_t k = 0; k < scheme_.group; ++k) {
        codes[columns[k]] = search_.ladder().code_of(search_.levels()[k][lane]);
      }
    }
  }

  void pass_errors_on(int64_t start, const GroupGrids& grids) {
    float* all = feedback_.rounded.mutable_values<float>().data();
    for (int64_t j = start; j < start + scheme_.group; ++j) {
      Lanes rounded = search_.levels()[j - start];
      for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
        rounded[lane] = grids.scale[lane] * rounded[lane] + grids.offset[lane];
      }
      std::copy_n(rounded.begin(), lanes(), all + (first_ + j) * outputs_ + output_);
      add_scaled(rounded, -1, weights_[j]);
      for (int64_t k = 0; k < start; ++k) add_scaled(owed_[k], -lower(j, k), rounded);
    }
  }

  const BlockScheme& scheme_;
  ErrorFeedback& feedback_;
  std::vector<int64_t> order_;
  int64_t outputs_;
  BlockCodes coded_;
  Search search_;

  int64_t first_ = 0;   // of the block
  int64_t output_ = 0;  // the tile's first
  std::vector<float> lower_;
  std::vector<GroupProblem> groups_;
  std::vector<Lanes> weights_;
  std::vector<Lanes> owed_;
  std::vector<Lanes> moves_;  // from the weights to the targets
};

template <typename Search>
BlockCodes round_by(const BlockScheme& scheme, const Tensor& shared, ErrorFeedback& feedback,
                    const std::vector<int64_t>& order) {
  BlockRounder<Search> rounder(scheme, shared, feedback, order);
  if (feedback.lower.defined()) {
    feedback.run(scheme.block, scheme.block, [&](int64_t first, int64_t) { rounder.round(first); });
  } else {
    for (int64_t first = 0; first < std::ssize(order); first += scheme.block) rounder.round(first);
  }
  return std::move(rounder).take_codes();
}

BlockCodes round_in_order(const BlockScheme& scheme, const Tensor& shared, ErrorFeedback& feedback,
                          const std::vector<int64_t>& order) {
  return scheme.codebook != nullptr ? round_by<CodebookSearch>(scheme, shared, feedback, order)
                                    : round_by<GridSearch>(scheme, shared, feedback, order);
}

Tensor given_or_fitted(const Tensor& shared, const Tensor& weights, const BlockScheme& scheme) {
  return shared.defined() || !scheme.shared ? shared : fit_shared_factors(weights, scheme);
}

}  // namespace

BlockCodes round_blocks(const Tensor& weights, const BlockScheme& scheme, const Tensor& shared) {
  std::vector<int64_t> order(weights.dim(1));
  std::iota(order.begin(), order.end(), 0);
  ErrorFeedback columns{.aims = row_major(cast(swap_axes(weights, 0, 1), DType::kFloat32))};
  return round_in_order(scheme, given_or_fitted(shared, weights, scheme), columns, order);
}

BlockCodes solve_blocks(const Reconstruction& problem, const BlockScheme& scheme,
                        const Tensor& shared) {
  const std::vector<int64_t> order = order_columns(problem.diagonal().to_vector<float>(), scheme);
  const auto by_column = [places = Tensor::of(order)](const Tensor& x) {
    return row_major(take(row_major(swap_axes(squeeze(x, 0), 0, 1)), places, 0));
  };
  ErrorFeedback feedback{factor_with_damping(in_order(squeeze(problem.curvature(), 0), order), 0),
                         by_column(problem.weights())};
  // The slope is what the columns owe before any is rounded.
  feedback.owed = solve_lower(feedback.lower, by_column(problem.slope()));
  feedback.rounded = Tensor::empty(feedback.aims.shape(), DType::kFloat32);
  const Tensor factors = given_or_fitted(shared, squeeze(problem.weights(), 0), scheme);
  return round_in_order(scheme, factors, feedback, order);
}

}  // namespace wring
