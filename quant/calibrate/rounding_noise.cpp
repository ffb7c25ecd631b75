#include "quant/calibrate/rounding_noise.h"

#include <algorithm>
#include <cmath>

#include "core/stats/tensor_stats.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/calibrate/distribution.h"

namespace wring {
namespace {

constexpr int kProfileBins = 64;
// So that a large weight is never held twice.
constexpr int64_t kElementsPerPiece = int64_t{1} << 18;

std::optional<double> relative(double error, double energy) {
  return energy > 0 ? std::optional(error / energy) : std::nullopt;
}

// Rounded so that they add up to `total`.
std::vector<int64_t> linear_counts(const Distribution& distribution, int64_t total) {
  const auto [least, greatest] = distribution.range();
  if (least == greatest) return {total};
  std::vector<int64_t> counts;
  int64_t counted = 0;
  for (int bin = 1; bin < kProfileBins; ++bin) {
    const double edge = std::lerp(least, greatest, static_cast<double>(bin) / kProfileBins);
    const int64_t below = std::llround(distribution.share_up_to(edge) * static_cast<double>(total));
    counts.push_back(below - counted);
    counted = below;
  }
  counts.push_back(total - counted);
  return counts;
}

}  // namespace

std::optional<double> weight_noise(const Tensor& weight, const Quantizer& quantizer) {
  if (weight.size() == 0) return std::nullopt;
  double error = 0;
  double energy = 0;
  const auto add = [&](const Tensor& piece, const Quantizer& grid) {
    const Tensor values = cast(piece, DType::kFloat32);
    error += sum_of_squares(quantized_values(values, grid) - values).item<double>();
    energy += sum_of_squares(values).item<double>();
  };
  if (weight.rank() < 2) {
    add(weight, quantizer);
    return relative(error, energy);
  }

  const int64_t across = normalize_axis(quantizer.axis, weight.rank()) == 0 ? 1 : 0;
  const int64_t size = weight.dim(across);
  const int64_t step = std::max<int64_t>(kElementsPerPiece / (weight.size() / size), 1);
  for (int64_t first = 0; first < size; first += step) {
    const int64_t count = std::min(step, size - first);
    Quantizer grid = quantizer;
    if (grid.block != 0) {
      grid.scale = slice(grid.scale, across, first, count);
      grid.zero_point = slice(grid.zero_point, across, first, count);
    }
    add(slice(weight, across, first, count), grid);
  }
  return relative(error, energy);
}

ValueProfile profile_values(const Histogram& histogram, const Grid& grid, Interval relevant) {
  const Distribution felt(histogram, relevant);
  const Distribution::Distortion distortion = felt.distortion(grid);
  const Interval span = grid.span();
  const double margin = grid.scale / 2.0;
  const double kept = felt.share_up_to(span.high + margin) - felt.share_up_to(span.low - margin);
  return {linear_counts(Distribution(histogram), finite_count(histogram)),
          felt.share_up_to(HUGE_VAL) - kept,
          relative(distortion.rounding_error + distortion.clipping_error, felt.energy())};
}

}  // namespace wring
