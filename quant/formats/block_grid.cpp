#include "quant/formats/block_grid.h"

#include "core/graph/layer.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/formats/grid.h"

namespace wring {
namespace {

constexpr double kSmallestHalf = 0x1p-24;

// The clipped ranges that are tried. A block of a few values never gains by clipping far.
constexpr int kClippings = 16;
constexpr double kDeepestClipOfBlock = 0.3;
constexpr double kDeepestClipOfChannel = 0.7;

// [groups, outputs, columns] as [blocks, entries of a block, taps, groups, outputs], filled up with
// zeros. With the outputs last, the arithmetic runs in long rows however short a block is.
Tensor in_blocks(const Tensor& matrix, int64_t taps, const BlockFormat& format) {
  const Tensor columns = permute(matrix, {2, 0, 1});
  const int64_t count = columns.dim(0);
  if (format.block == 0) {
    return reshape(row_major(columns), {1, count, 1, matrix.dim(0), matrix.dim(1)});
  }
  const int64_t span = format.block * taps;
  const Tensor filled =
      pad(columns, {0, 0, 0}, {(span - count % span) % span, 0, 0}, Tensor::scalar(0.0F));
  return reshape(row_major(filled), {-1, format.block, taps, matrix.dim(0), matrix.dim(1)});
}

// Grids that span `share` of the ranges, which hold zero, about their middles.
BlockGrids spanning(const Tensor& low, const Tensor& high, double share,
                    const BlockFormat& format) {
  const auto [lowest, highest, seed] = bounds_of(format.codes());
  Tensor scale = format.symmetric ? map(MapOp::kMax, low * (1 / lowest), high * (1 / highest))
                                  : high * (1 / highest) - low * (1 / highest);
  const double smallest = format.scale_type == DType::kFloat16 ? kSmallestHalf : kSmallestScale;
  scale = map(MapOp::kMax, std::move(scale) * share, full({}, smallest, DType::kFloat32));
  scale = cast(cast(std::move(scale), format.scale_type), DType::kFloat32);
  if (format.symmetric) return {scale, full(scale.shape(), 0, DType::kFloat32)};
  Tensor zero_point = (low + high) * -0.5 / scale + highest / 2;
  return {scale, map(MapOp::kClamp, map(MapOp::kRound, std::move(zero_point)), {lowest, highest})};
}

Tensor squared_error(const Tensor& blocks, const BlockGrids& grids, const Tensor& importance,
                     const BlockFormat& format) {
  Tensor errors = map(MapOp::kSquare, map(MapOp::kFakeQuantize, blocks, grids.scale,
                                          grids.zero_point, bounds_of(format.codes())) -
                                          blocks);
  if (importance.defined()) errors = std::move(errors) * importance;
  return reduce(ReduceOp::kSum, errors, {1});
}

}  // namespace

IntegerRange BlockFormat::codes() const {
  return GridFormat{symmetric ? DType::kInt8 : DType::kUInt8, bits}.codes();
}

int64_t block_of(int64_t column, int64_t taps, const BlockFormat& format) {
  return format.block == 0 ? 0 : column / taps / format.block * taps + column % taps;
}

BlockGrids fit_block_grids(const Tensor& weights, int64_t taps, const BlockFormat& format,
                           const Tensor& importance) {
  const Tensor blocks = in_blocks(weights, taps, format);
  const Tensor zero = Tensor::scalar(0.0F);
  const Tensor low = map(MapOp::kMin, reduce(ReduceOp::kMin, blocks, {1}), zero);
  const Tensor high = map(MapOp::kMax, reduce(ReduceOp::kMax, blocks, {1}), zero);
  BlockGrids best = spanning(low, high, 1, format);

  if (format.clips) {
    const Tensor weighing = importance.defined() ? in_blocks(importance, taps, format) : Tensor();
    const double deepest = format.block == 0 ? kDeepestClipOfChannel : kDeepestClipOfBlock;
    Tensor least = squared_error(blocks, best, weighing, format);
    for (int clipping = 1; clipping <= kClippings; ++clipping) {
      const BlockGrids grids = spanning(low, high, 1 - deepest * clipping / kClippings, format);
      const Tensor error = squared_error(blocks, grids, weighing, format);
      const Tensor is_better = map(MapOp::kLess, error, least);
      least = map(MapOp::kMin, error, std::move(least));
      best = {map(MapOp::kSelect, is_better, grids.scale, best.scale),
              map(MapOp::kSelect, is_better, grids.zero_point, best.zero_point)};
    }
  }
  const auto by_output = [&](const Tensor& x) {
    return permute(reshape(x, {-1, weights.dim(0), weights.dim(1)}), {1, 2, 0});
  };
  return {by_output(best.scale), by_output(best.zero_point)};
}

Quantizer block_quantizer(const BlockGrids& grids, const BlockFormat& format, const Node& layer,
                          const Shape& weight_shape) {
  const bool outputs_first = output_axis(layer) == 0;
  Shape shape{weight_shape[output_axis(layer)]};
  if (format.block != 0) {
    shape = weight_shape;
    shape[input_axis(layer)] = -1;
  }
  const auto laid_out = [&](const Tensor& x) {
    return row_major(reshape(outputs_first ? x : swap_axes(x, 1, 2), shape));
  };
  return {.scale = laid_out(grids.scale),
          .zero_point = laid_out(grids.zero_point),
          .codes = format.codes(),
          .axis = format.block == 0 ? output_axis(layer) : input_axis(layer),
          .ranging = Ranging::kFixed,
          .block = format.block,
          .is_weight_only = true};
}

}  // namespace wring
