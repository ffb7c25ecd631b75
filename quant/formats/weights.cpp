#include "quant/formats/weights.h"

#include <algorithm>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/formats/grid.h"

namespace wring {
namespace {

Tensor apply(MapOp op, const Tensor& x, const Quantizer& quantizer) {
  const auto aligned = [&](const Tensor& parameter) {
    if (quantizer.block != 0) {
      const Tensor blocks = iota(x.dim(quantizer.axis)) / Tensor::scalar(quantizer.block);
      return take(parameter, blocks, quantizer.axis);
    }
    return parameter.rank() == 0 ? parameter : along_axis(parameter, quantizer.axis, x.rank());
  };
  return map(op, x, aligned(quantizer.scale), aligned(quantizer.zero_point),
             bounds_of(quantizer.codes));
}

std::vector<float> reduce_channels(ReduceOp op, const Tensor& x, const WeightFormat& format) {
  const auto axes = format.axis ? axes_but(x, *format.axis) : all_axes(x);
  return reduce(op, x, axes).to_vector<float>();
}

// For each channel, the best of its full scale and fractions of it down to 30%.
std::vector<float> clip_scales(const Tensor& weight, const std::vector<float>& full_scales,
                               const WeightFormat& format) {
  std::vector<float> best = full_scales;
  std::vector<float> least_errors(best.size(), std::numeric_limits<float>::infinity());
  for (int percent = 100; percent >= 30; percent -= 2) {
    std::vector<float> scales = full_scales;
    for (float& scale : scales) {
      scale = std::max(scale * static_cast<float>(percent) / 100, kSmallestScale);
    }
    Tensor difference = quantized_values(weight, weight_quantizer(scales, format)) - weight;
    const std::vector<float> errors =
        reduce_channels(ReduceOp::kSum, map(MapOp::kSquare, std::move(difference)), format);
    for (size_t i = 0; i < best.size(); ++i) {
      if (errors[i] < least_errors[i]) {
        least_errors[i] = errors[i];
        best[i] = scales[i];
      }
    }
  }
  return best;
}

}  // namespace

Quantizer fit_weights(const Tensor& weight, const WeightFormat& format) {
  std::vector<float> scales = reduce_channels(ReduceOp::kMax, weight, format);
  const std::vector<float> minima = reduce_channels(ReduceOp::kMin, weight, format);
  for (size_t i = 0; i < scales.size(); ++i) {
    scales[i] = std::max(std::max(scales[i], -minima[i]) / static_cast<float>(format.limit),
                         kSmallestScale);
  }
  return weight_quantizer(format.clips ? clip_scales(weight, scales, format) : scales, format);
}

Quantizer weight_quantizer(const std::vector<float>& scales, const WeightFormat& format) {
  const Tensor scale = scales.size() == 1 ? Tensor::scalar(scales[0]) : Tensor::of(scales);
  return {.scale = scale,
          .zero_point = full(scale.shape(), 0, DType::kFloat32),
          .codes = {-format.limit, format.limit},
          .axis = format.axis.value_or(0)};
}

Tensor quantized_codes(const Tensor& x, const Quantizer& quantizer) {
  return apply(MapOp::kQuantize, x, quantizer);
}

Tensor quantized_values(const Tensor& x, const Quantizer& quantizer) {
  return apply(MapOp::kFakeQuantize, x, quantizer);
}

}  // namespace wring
