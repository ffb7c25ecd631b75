#include "quant/round/gptq.h"

#include <algorithm>
#include <numeric>

#include "core/base/error.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/linear_algebra.h"
#include "core/tensor/math.h"
#include "quant/formats/weights.h"

namespace wring {
namespace {

// Up to this many columns pass their errors on one by one; more do so by a matrix product.
constexpr int64_t kShortRun = 8;

constexpr double kFirstExtraDamping = 1e-3;
constexpr double kLastExtraDamping = 1e6;

Tensor one_group(const Tensor& x, int64_t group) { return squeeze(slice(x, 0, group, 1), 0); }

// Rounding in the sums can leave a matrix just short of positive definite.
Tensor factor_with_damping(const Tensor& curvature, double damping) {
  const int64_t size = curvature.dim(0);
  const Tensor diagonal = slice(reshape(curvature, {-1}), 0, 0, size, size + 1);
  if (damping > 0) assign(diagonal, diagonal + damping);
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
  Sweep(Tensor lower, Tensor weights, Tensor aims, Grids grids, std::vector<int64_t> blocks,
        const NumberFormat& format)
      : lower_(std::move(lower)),
        weights_(std::move(weights)),
        aims_(std::move(aims)),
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
    assign(owed, matmul(coupling, late(aims_) - late(rounded_)) + owed);
    round_columns(first, early);
  }

  // Passes its error on to the columns from `first`.
  void round_column(int64_t column, int64_t first) {
    const auto row = [&](const Tensor& x) { return slice(x, 0, column, 1); };
    const auto block = [&](const Tensor& x) { return slice(x, 0, blocks_[column], 1); };
    const float pivot = lower_.values<float>()[column * lower_.dim(0) + column];
    const Tensor nearest = format_.round(row(aims_) + row(owed_) * (1 / pivot),
                                         {block(grids_.scale), block(grids_.zero_point)});
    const Tensor is_zero = map(MapOp::kEqual, row(weights_), Tensor::scalar(0.0F));
    assign(row(rounded_), map(MapOp::kSelect, is_zero, row(weights_), nearest));

    const Tensor coupling = swap_axes(slice(row(lower_), 1, first, column - first), 0, 1);
    const Tensor owed = slice(owed_, 0, first, column - first);
    assign(owed, map(MapOp::kMultiplyAdd, coupling, row(aims_) - row(rounded_), owed));
  }

  Tensor lower_;
  Tensor weights_;
  Tensor aims_;  // the weights of least error, which e is measured from
  Grids grids_;  // [blocks, outputs]
  std::vector<int64_t> blocks_;
  const NumberFormat& format_;
  Tensor owed_;  // for each column k, the sum over the rounded columns j of L[j, k] * -e[j]
  Tensor rounded_;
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
      Sweep(lower, weights, aims, {own(grids.scale), own(grids.zero_point)}, blocks, format).run();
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
