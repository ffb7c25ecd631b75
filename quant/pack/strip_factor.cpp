#include "quant/pack/strip_factor.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/graph/packed/codebook.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/linear_algebra.h"
#include "core/tensor/math.h"
#include "quant/round/error_feedback.h"

namespace wring {
namespace {

// The factorization subtracts nearly equal numbers.
Tensor multiply_exactly(const Tensor& a, const Tensor& b) {
  const WithoutTf32 exact;
  return multiply(a, b, Precision::kFloat32);
}

// The three parts of a finished strip, which are views.
struct FinishedParts {
  explicit FinishedParts(const Tensor& finished)
      : height(finished.dim(0)),
        first(finished.dim(1) - 2 * height),
        before(slice(finished, 1, 0, first)),
        square(slice(finished, 1, first, height)),
        inverse(slice(finished, 1, first + height, height)) {}

  int64_t height;
  int64_t first;
  Tensor before;
  Tensor square;
  Tensor inverse;
};

// The tile of `strip` under the square of the strip whose part before its square is `before`, less
// what the columns before account for.
Tensor remaining_tile(const Tensor& strip, const Tensor& before) {
  const int64_t first = before.dim(1);
  return slice(strip, 1, first, before.dim(0)) -
         multiply_exactly(slice(strip, 1, 0, first), swap_axes(before, 0, 1));
}

}  // namespace

std::array<int64_t, 3> ordering_key(const BlockScheme& scheme) {
  return {scheme.block, scheme.group, scheme.codebook != nullptr ? scheme.codebook->span() : 1};
}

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
  const int64_t tied = ordering_key(scheme).back();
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

// Taller strips make for faster products, but reach further across the diagonal.
int64_t strip_height(int64_t columns, const BlockScheme& scheme) {
  return std::max<int64_t>(scheme.block, columns < 4096 ? 128 : 256);
}

Tensor diagonal_of_strip(const Tensor& strip) {
  const int64_t length = strip.dim(1);
  return slice(reshape(strip, {-1}), 0, length - strip.dim(0), strip.dim(0), length + 1);
}

void eliminate(const Tensor& strip, const Tensor& finished) {
  const FinishedParts parts(finished);
  assign(slice(strip, 1, parts.first, parts.height),
         multiply_exactly(remaining_tile(strip, parts.before), swap_axes(parts.inverse, 0, 1)));
}

Shape finished_shape(const Shape& strip) { return {strip[0], strip[1] + strip[0]}; }

// The square is small, and goes to the host.
Tensor finish_strip(const Tensor& strip) {
  Tensor finished = Tensor::empty(finished_shape(strip.shape()), DType::kFloat32, strip.device());
  const FinishedParts parts(finished);
  assign(parts.before, slice(strip, 1, 0, parts.first));
  const Tensor square = cholesky(remaining_tile(strip, parts.before));
  if (!square.defined()) {
    assign(finished, Tensor::scalar(NAN));
    return finished;
  }
  const Tensor identity = full(square.shape(), 0, DType::kFloat32);
  assign(diagonal_of_strip(identity), Tensor::scalar(1.0F));
  assign(parts.square, square);
  assign(parts.inverse, solve_lower(square, identity));
  return finished;
}

FactorStrip::FactorStrip(const Tensor& finished, Precision precision) {
  const FinishedParts parts(finished);
  before = Tensor::empty(parts.before.shape(), operand_type(precision), finished.device());
  assign(before, parts.before);
  inverse = row_major(parts.inverse);
  const Tensor square = row_major(parts.square);
  pivots = row_major(diagonal_of_strip(square));
  coupling = row_major(swap_axes(square / pivots, 0, 1));
  is_sound = slice(pivots, 0, 0, 1).item<float>() > 0;
}

StripFactor factor_in_strips(const Tensor& curvature, const BlockScheme& scheme) {
  const int64_t columns = curvature.dim(0);
  const int64_t height = strip_height(columns, scheme);
  StripFactor factor{order_columns(diagonal_of_strip(curvature).to_vector<float>(), scheme)};
  const Tensor order = Tensor::of(factor.order);
  damp_until_factored([&](double extra) {
    factor.strips.clear();
    Tensors finished;
    for (int64_t first = 0; first < columns; first += height) {
      const int64_t end = std::min(first + height, columns);
      const Tensor rows = take(curvature, slice(order, 0, first, end - first), 0);
      const Tensor strip = row_major(take(rows, slice(order, 0, 0, end), 1));
      assign(diagonal_of_strip(strip), diagonal_of_strip(strip) + extra);
      for (const Tensor& earlier : finished) eliminate(strip, earlier);
      factor.strips.emplace_back(finished.emplace_back(finish_strip(strip)), factor.precision);
    }
    return std::ranges::all_of(factor.strips, &FactorStrip::is_sound);
  });
  return factor;
}

void solve_in_place(const StripFactor& factor, const Tensor& right) {
  const DType type = operand_type(factor.precision);
  const bool is_narrow = type != right.dtype();
  const Tensor solved = is_narrow ? Tensor::empty(right.shape(), type, right.device()) : right;
  for (const FactorStrip& strip : factor.strips) {
    const auto own = [&](const Tensor& all) {
      return slice(all, 0, strip.first(), strip.height());
    };
    const Tensor known =
        multiply(strip.before, slice(solved, 0, 0, strip.first()), factor.precision);
    const Tensor solution = multiply_exactly(strip.inverse, own(right) - known);
    assign(own(right), solution);
    if (is_narrow) assign(own(solved), solution);
  }
}

}  // namespace wring
