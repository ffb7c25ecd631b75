#include "quant/round/gptq.h"

#include <algorithm>
#include <numeric>

#include "core/tensor/layout.h"
#include "core/tensor/linear_algebra.h"
#include "core/tensor/math.h"
#include "quant/formats/weights.h"
#include "quant/round/error_feedback.h"

namespace wring {
namespace {

// Up to this many columns pass their errors on one by one; more do so by a matrix product.
constexpr int64_t kShortRun = 8;

Tensor one_group(const Tensor& x, int64_t group) { return squeeze(slice(x, 0, group, 1), 0); }

// One group's columns, as the rows of [columns, outputs], by rising curvature.
class ColumnRounder {
 public:
  ColumnRounder(Tensor lower, Tensor weights, Tensor aims, Grids grids, std::vector<int64_t> blocks,
                const NumberFormat& format)
      : feedback_{std::move(lower), std::move(aims), full(weights.shape(), 0, DType::kFloat32),
                  Tensor::empty(weights.shape(), DType::kFloat32)},
        weights_(std::move(weights)),
        grids_(std::move(grids)),
        blocks_(std::move(blocks)),
        format_(format) {}

  Tensor run() && {
    feedback_.run(1, kShortRun, [this](int64_t first, int64_t count) {
      for (int64_t column = first + count - 1; column >= first; --column) {
        round_column(column, first);
      }
    });
    return std::move(feedback_.rounded);
  }

 private:
  // Passes its error on to the columns from `first`.
  void round_column(int64_t column, int64_t first) {
    const auto row = [&](const Tensor& x) { return slice(x, 0, column, 1); };
    const auto block = [&](const Tensor& x) { return slice(x, 0, blocks_[column], 1); };
    const auto& [lower, aims, owed, rounded] = feedback_;
    const float pivot = lower.values<float>()[column * lower.dim(0) + column];
    const Tensor nearest = format_.round(row(aims) + row(owed) * (1 / pivot),
                                         {block(grids_.scale), block(grids_.zero_point)});
    const Tensor is_zero = map(MapOp::kEqual, row(weights_), Tensor::scalar(0.0F));
    assign(row(rounded), map(MapOp::kSelect, is_zero, row(weights_), nearest));

    const Tensor coupling = swap_axes(slice(row(lower), 1, first, column - first), 0, 1);
    const Tensor debts = slice(owed, 0, first, column - first);
    assign(debts, map(MapOp::kMultiplyAdd, coupling, row(aims) - row(rounded), debts));
  }

  ErrorFeedback feedback_;  // its aims are the weights of least error
  Tensor weights_;
  Grids grids_;  // [blocks, outputs]
  std::vector<int64_t> blocks_;
  const NumberFormat& format_;
};

Tensor solve_group(const Reconstruction& problem, int64_t group, int64_t taps,
                   const NumberFormat& format, const Grids& grids, double extra_damping) {
  const std::vector<float> diagonal = one_group(problem.diagonal(), group).to_vector<float>();
  std::vector<int64_t> columns(diagonal.size());
  std::iota(columns.begin(), columns.end(), 0);
  std::ranges::stable_sort(columns, {}, [&](int64_t column) { return diagonal[column]; });
  std::vector<int64_t> places(columns.size());
  std::vector<int64_t> blocks(columns.size());
  for (int64_t place = 0; place < std::ssize(columns); ++place) {
    places[columns[place]] = place;
    blocks[place] = block_of(columns[place], taps, format);
  }
  const Tensor order = Tensor::of(columns);
  const auto own = [&](const Tensor& x) { return row_major(swap_axes(one_group(x, group), 0, 1)); };
  const auto in_order = [&](const Tensor& x) { return row_major(take(own(x), order, 0)); };

  const Tensor lower = factor_with_damping(
      row_major(take(take(one_group(problem.curvature(), group), order, 0), order, 1)),
      extra_damping);
  const Tensor weights = in_order(problem.weights());
  const Tensor slope = one_group(problem.slope(), group);
  const bool has_slope = reduce(ReduceOp::kAbsMax, slope, {0, 1}).item<float>() > 0;
  const Tensor aims =
      has_slope ? weights + cholesky_solve(lower, in_order(problem.slope())) : weights;
  const Tensor rounded =
      ColumnRounder(lower, weights, aims, {own(grids.scale), own(grids.zero_point)}, blocks, format)
          .run();
  return unsqueeze(swap_axes(take(rounded, Tensor::of(places), 0), 0, 1), 0);
}

}  // namespace

Tensor gptq(const Reconstruction& problem, int64_t taps, const NumberFormat& format,
            const Grids& grids, double extra_damping) {
  Tensors weights;
  for (int64_t group = 0; group < problem.weights().dim(0); ++group) {
    weights.push_back(solve_group(problem, group, taps, format, grids, extra_damping));
  }
  return concatenate(weights, 0);
}

}  // namespace wring
