#include "quant/pack/type_costs.h"

#include <algorithm>
#include <numeric>

#include "core/graph/pieces.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/pack/block_solver.h"

namespace wring {
namespace {

// The solver takes as long over fewer.
constexpr int64_t kSampledRows = 32;

Tensor row_mean_squares(Tensor x) { return mean(map(MapOp::kSquare, std::move(x)), {1}); }

// At even steps through the sum of `shares`. A row may thus be taken more than once.
Tensor sample_of_rows(const Tensor& weight, std::vector<double> shares) {
  std::partial_sum(shares.begin(), shares.end(), shares.begin());
  std::vector<int64_t> rows;
  for (int64_t at = 0; at < kSampledRows; ++at) {
    const double point = shares.back() * (static_cast<double>(at) + 0.5) / kSampledRows;
    rows.push_back(std::ranges::lower_bound(shares, point) - shares.begin());
  }
  return row_major(cast(take(weight, Tensor::of(rows), 0), DType::kFloat32));
}

Tensor error_of_nearest(const Tensor& rows, const PackedFormat& format) {
  return weights_of(format.scheme, round_blocks(rows, format.scheme).coded) - rows;
}

Reconstruction problem_of_rows(const Tensor& rows, const LayerMoments& moments, bool has_bias,
                               const SolverOptions& options) {
  SolvableLayer layer{{.op = "Gemm"}, rows, full({kSampledRows}, 0, DType::kFloat32)};
  layer.node.attributes["transB"] = int64_t{1};
  if (has_bias) layer.bias.emplace();
  return {layer, moments, 0, kSampledRows, options};
}

}  // namespace

ErrorProbes probe_errors(const Tensor& weight, const PackedFormat& format,
                         const LayerMoments& moments, bool has_bias, const SolverOptions& options) {
  const Tensor rows = sample_of_rows(weight, std::vector<double>(weight.dim(0), 1));
  Tensor errors = error_of_nearest(rows, format);
  const Tensor unit = map(MapOp::kSqrt, row_mean_squares(errors));
  Tensor shifts = full({kSampledRows, 1}, 0, DType::kFloat32);
  if (moments.rows > 0) {
    const Reconstruction problem = problem_of_rows(rows, moments, has_bias, options);
    const Tensor solved = weights_of(format.scheme, solve_blocks(problem, format.scheme).coded);
    errors = solved - rows;
    if (has_bias) shifts = squeeze(problem.bias_shift(unsqueeze(solved, 0)), 0);
  }
  // A row that this type holds exactly has errors in others all the same.
  const Tensor is_exact = map(MapOp::kEqual, unit, Tensor::scalar(0.0F));
  const Tensor signs = map(MapOp::kSign, random_uniform(rows.shape(), 0) + -0.5);
  return {row_major(swap_axes(map(MapOp::kSelect, is_exact, signs, errors / unit), 0, 1)),
          reshape(map(MapOp::kSelect, is_exact, unit, shifts / unit), {-1})};
}

std::vector<double> estimate_costs(const Tensor& weight, const Tensor& sensitivity,
                                   const std::vector<const PackedFormat*>& types) {
  // A row's error goes by its own size.
  std::vector<double> shares = sensitivity.to_vector<double>();
  for_each_piece(weight, 0, [&](int64_t row, int64_t count) {
    const Tensor sizes = row_mean_squares(cast(slice(weight, 0, row, count), DType::kFloat32));
    for (const double size : sizes.to_vector<double>()) shares[row++] *= size;
  });
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  std::vector<double> costs(types.size());
  if (total == 0) return costs;

  const Tensor rows = sample_of_rows(weight, std::move(shares));
  const Tensor sizes = row_mean_squares(rows);
  std::ranges::transform(types, costs.begin(), [&](const PackedFormat* type) {
    return total *
           mean(row_mean_squares(error_of_nearest(rows, *type)) / sizes, {0}).item<double>();
  });
  return costs;
}

}  // namespace wring
