#include "quant/pack/shared_factors.h"

#include <algorithm>
#include <cmath>

#include "core/graph/number_formats/small_floats.h"
#include "core/graph/pieces.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

float greatest_magnitude(const Tensor& weights) {
  float greatest = 0;
  for_each_piece(weights, 0, [&](int64_t first, int64_t count) {
    const Tensor piece = cast(slice(weights, 0, first, count), DType::kFloat32);
    greatest = std::max(greatest, reduce(ReduceOp::kAbsMax, piece, {0, 1}).item<float>());
  });
  return greatest;
}

float factor_holding(float magnitude, const BlockScheme& scheme) {
  const auto largest = static_cast<float>(range_of(*scheme.element).highest);
  if (!scheme.has_multiples()) {
    return storable_factor(scheme.factor_type, std::max(magnitude / largest, 0x1p-24F));
  }
  // A power of two keeps every weight exact in 16 bits. The search wants scales to spare.
  const float widest = largest * static_cast<float>(range_of(DType::kFloat8).highest);
  return std::exp2(std::ceil(std::log2(std::max(2 * magnitude / widest, 0x1p-60F))));
}

// With so few codes, a row's largest weights are worth clipping.
Tensor clipped_factors(const Tensor& rows, const Tensor& whole, const BlockScheme& scheme) {
  constexpr int kClippings = 16;
  constexpr double kDeepestClip = 0.7;
  Tensor best = whole;
  Tensor least = Tensor::scalar(INFINITY);
  for (int clipping = 0; clipping <= kClippings; ++clipping) {
    Tensor factors = whole * (1 - kDeepestClip * clipping / kClippings);
    for (float& factor : factors.mutable_values<float>()) {
      factor = storable_factor(scheme.factor_type, std::max(factor, 0x1p-24F));
    }
    const Tensor misses = nearest_of(*scheme.element, rows / factors) * factors - rows;
    const Tensor error = sum_of_squares(misses, {1});
    best = map(MapOp::kSelect, map(MapOp::kLess, error, least), factors, best);
    least = map(MapOp::kMin, error, least);
  }
  return best;
}

Tensor fit_rows(const Tensor& weights, const BlockScheme& scheme) {
  const Tensor all = Tensor::empty({weights.dim(0), 1}, DType::kFloat32);
  for_each_piece(weights, 0, [&](int64_t first, int64_t count) {
    const Tensor rows = row_major(cast(slice(weights, 0, first, count), DType::kFloat32));
    Tensor factors = row_major(reduce(ReduceOp::kAbsMax, rows, {1}));
    for (float& each : factors.mutable_values<float>()) each = factor_holding(each, scheme);
    assign(slice(all, 0, first, count),
           scheme.code_bits() < 8 ? clipped_factors(rows, factors, scheme) : factors);
  });
  return all;
}

Tensor fit_tiles(const Tensor& weights, const BlockScheme& scheme) {
  const auto [height, width] = *scheme.shared;
  const Tensor all =
      Tensor::empty({weights.dim(0), weights.dim(1) / scheme.block}, DType::kFloat32);
  for (int64_t top = 0; top < weights.dim(0); top += height) {
    const int64_t rows = std::min(height, weights.dim(0) - top);
    for (int64_t left = 0; left < weights.dim(1); left += width) {
      const int64_t columns = std::min(width, weights.dim(1) - left);
      const Tensor tile = slice(slice(weights, 0, top, rows), 1, left, columns);
      assign(slice(slice(all, 0, top, rows), 1, left / scheme.block, columns / scheme.block),
             fit_common_factor({tile}, scheme));
    }
  }
  return all;
}

}  // namespace

Tensor fit_shared_factors(const Tensor& weights, const BlockScheme& scheme) {
  const Tensor factors =
      scheme.shared->rows == 1 ? fit_rows(weights, scheme) : fit_tiles(weights, scheme);
  return broadcast_to(factors, {weights.dim(0), weights.dim(1) / scheme.block});
}

Tensor fit_common_factor(const Tensors& matrices, const BlockScheme& scheme) {
  float magnitude = 0;
  for (const Tensor& matrix : matrices) magnitude = std::max(magnitude, greatest_magnitude(matrix));
  return Tensor::scalar(factor_holding(magnitude, scheme));
}

}  // namespace wring
