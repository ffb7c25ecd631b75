#include "quant/formats/weights.h"

#include "core/graph/number_formats/small_floats.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// [groups, outputs, columns] as [blocks, entries of a block, taps, groups, outputs], filled up with
// zeros. With the outputs last, the arithmetic runs in long rows however short a block is.
Tensor in_blocks(const Tensor& matrix, int64_t taps, int64_t block) {
  const Tensor columns = permute(matrix, {2, 0, 1});
  const int64_t count = columns.dim(0);
  if (block == 0) return reshape(row_major(columns), {1, count, 1, matrix.dim(0), matrix.dim(1)});
  const int64_t span = block * taps;
  const Tensor filled =
      pad(columns, {0, 0, 0}, {(span - count % span) % span, 0, 0}, Tensor::scalar(0.0F));
  return reshape(row_major(filled), {-1, block, taps, matrix.dim(0), matrix.dim(1)});
}

}  // namespace

std::optional<int64_t> scale_axis(const Layer& layer, const NumberFormat& format) {
  return format.is_per_tensor() ? std::nullopt : layer.channel_axis();
}

Quantizer fit_weights(const Layer& layer, const NumberFormat& format) {
  const std::optional<int64_t> axis = scale_axis(layer, format);
  const Grids grids =
      format.fit(layer.weight, axis ? axes_but(layer.weight, *axis) : all_axes(layer.weight));
  return weight_quantizer(grids.scale.to_vector<float>(), layer, format);
}

Quantizer weight_quantizer(const std::vector<float>& scales, const Layer& layer,
                           const NumberFormat& format) {
  const Tensor scale = scales.size() == 1 ? Tensor::scalar(scales[0]) : Tensor::of(scales);
  return {.scale = scale,
          .zero_point = full(scale.shape(), 0, DType::kFloat32),
          .codes = format.codes,
          .axis = format.name == kNvfp4 ? format.inner_axis : scale_axis(layer, format).value_or(0),
          .format = format.name};
}

int64_t block_of(int64_t column, int64_t taps, const NumberFormat& format) {
  return format.block > 0 ? column / taps / format.block * taps + column % taps : 0;
}

Grids fit_matrix(const Tensor& weights, int64_t taps, const NumberFormat& format,
                 const Tensor& importance) {
  const Grids grids =
      format.fit(in_blocks(weights, taps, format.block), {1},
                 importance.defined() ? in_blocks(importance, taps, format.block) : Tensor());
  const auto by_output = [&](const Tensor& x) {
    return permute(reshape(x, {-1, weights.dim(0), weights.dim(1)}), {1, 2, 0});
  };
  return {by_output(grids.scale), by_output(grids.zero_point)};
}

Quantizer weight_only_quantizer(const Grids& grids, const WeightMatrix& matrix,
                                const NumberFormat& format) {
  const int64_t outputs = matrix.output_axis();
  const int64_t axis = format.block == 0 ? outputs : 1 - outputs;
  Shape shape{-1};
  if (format.block != 0) {
    shape = matrix.weight_shape();
    shape[axis] = -1;
  }
  const auto laid_out = [&](const Tensor& x) {
    return row_major(reshape(outputs == 0 ? x : swap_axes(x, 1, 2), shape));
  };
  return {.scale = laid_out(grids.scale),
          .zero_point = laid_out(grids.zero_point),
          .codes = format.codes,
          .axis = axis,
          .ranging = Ranging::kFixed,
          .block = format.block,
          .is_weight_only = true,
          .format = format.name};
}

}  // namespace wring
