#include "quant/round/gptq.h"

#include <algorithm>
#include <numeric>

#include "core/base/error.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/linear_algebra.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Up to this many columns pass their errors on one by one; more do so by a matrix product.
constexpr int64_t kShortRun = 8;

constexpr double kFirstExtraDamping = 1e-3;
constexpr double kLastExtraDamping = 1e6;

Tensor one_group(const Tensor& x, int64_t group) { return squeeze(slice(x, 0, group, 1), 0); }

// Rounding in the sums can leave a matrix just short of positive definite.
Tensor factor_with_damping(const Tensor& curvature) {
  const int64_t size = curvature.dim(0);
  const Tensor diagonal = slice(reshape(curvature, {-1}), 0, 0, size, size + 1);
  for (double extra = kFirstExtraDamping; extra < kLastExtraDamping;) {
    if (Tensor lower = cholesky(curvature); lower.defined()) return lower;
    assign(diagonal, diagonal + extra);
    extra *= 4;
  }
  throw Error("a layer's Gram matrix could not be factored");
}

// One group's columns, as the rows of [columns, outputs], by rising curvature.
//
// With H = L L^T, the error is the sum over k of (sum over j >= k of L[j, k] * e[j])^2. Going from
// the last column to the first, each term is thus settled by one column, whose best value follows
// from the errors after it. That is the paper's update, with no inverse to compute.
class Sweep {
 public:
  Sweep(Tensor lower, Tensor weights, Grids grids, std::vector<int64_t> blocks,
        const NumberFormat& format)
      : lower_(std::move(lower)),
        weights_(std::move(weights)),
        grids_(std::move(grids)),
        blocks_(std::move(blocks)),
        format_(format),
        owed_(full(weights_.shape(), 0, DType::kFloat32)),
        rounded_(Tensor::empty(weights_.shape(), DType::kFloat32)) {}

  Tensor run() && {
    round_columns(0, weights_.dim(0));
    return std::move(rounded_);
  }

 private:
  void round_columns(int64_t first, int64_t count) {
    if (count <= kShortRun) {
      for (int64_t column = first + count - 1; column >= first; --column) {
        round_column(column, first);
      }
      return;
    }
    const int64_t early = count / 2;
    const auto late = [&](const Tensor& x) { return slice(x, 0, first + early, count - early); };
    round_columns(first + early, count - early);
    const Tensor coupling = swap_axes(slice(late(lower_), 1, first, early), 0, 1);
    const Tensor owed = slice(owed_, 0, first, early);
    assign(owed, matmul(coupling, late(weights_) - late(rounded_)) + owed);
    round_columns(first, early);
  }

  // Passes its error on to the columns from `first`.
  void round_column(int64_t column, int64_t first) {
    const auto row = [&](const Tensor& x) { return slice(x, 0, column, 1); };
    const auto block = [&](const Tensor& x) { return slice(x, 0, blocks_[column], 1); };
    const float pivot = lower_.values<float>()[column * lower_.dim(0) + column];
    const Tensor nearest = format_.round(row(weights_) + row(owed_) * (1 / pivot),
                                         {block(grids_.scale), block(grids_.zero_point)});
    const Tensor is_zero = map(MapOp::kEqual, row(weights_), Tensor::scalar(0.0F));
    assign(row(rounded_), map(MapOp::kSelect, is_zero, row(weights_), nearest));

    const Tensor coupling = swap_axes(slice(row(lower_), 1, first, column - first), 0, 1);
    const Tensor owed = slice(owed_, 0, first, column - first);
    assign(owed, map(MapOp::kMultiplyAdd, coupling, row(weights_) - row(rounded_), owed));
  }

  Tensor lower_;
  Tensor weights_;
  Grids grids_;  // [blocks, outputs]
  std::vector<int64_t> blocks_;
  const NumberFormat& format_;
  Tensor owed_;  // for each column k, the sum over the rounded columns j of L[j, k] * -e[j]
  Tensor rounded_;
};

GptqResult solve_group(const Reconstruction& problem, int64_t group, int64_t taps,
                       const NumberFormat& format) {
  const Tensor importance = slice(problem.diagonal(), 0, group, 1);
  const std::vector<float> diagonal = importance.to_vector<float>();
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
  const auto transposed = [](const Tensor& x) { return row_major(swap_axes(x, 0, 1)); };

  const Tensor lower = factor_with_damping(
      row_major(take(take(one_group(problem.curvature(), group), order, 0), order, 1)));
  const Tensor weights = row_major(take(transposed(one_group(problem.weights(), group)), order, 0));
  const Grids grids = fit_matrix(slice(problem.weights(), 0, group, 1), taps, format, importance);
  const Grids by_block{transposed(squeeze(grids.scale, 0)),
                       transposed(squeeze(grids.zero_point, 0))};
  const Tensor rounded = Sweep(lower, weights, by_block, blocks, format).run();
  return {unsqueeze(swap_axes(take(rounded, Tensor::of(places), 0), 0, 1), 0), grids};
}

}  // namespace

GptqResult gptq(const Reconstruction& problem, int64_t taps, const NumberFormat& format) {
  Tensors weights;
  Tensors scales;
  Tensors zero_points;
  for (int64_t group = 0; group < problem.weights().dim(0); ++group) {
    const GptqResult part = solve_group(problem, group, taps, format);
    weights.push_back(part.weights);
    scales.push_back(part.grids.scale);
    zero_points.push_back(part.grids.zero_point);
  }
  return {concatenate(weights, 0), {concatenate(scales, 0), concatenate(zero_points, 0)}};
}

}  // namespace wring
