#include "quant/formats/grid.h"

#include <algorithm>
#include <cmath>

namespace wring {
namespace {

// For a tensor that was always zero. The next layer's bias is rounded to a multiple of this
// tensor's scale times its weights', so it must not be coarse.
constexpr Interval kRangeOfDeadTensor{0, 1e-2};

// Rounded down: a runtime drops a Clip before a quantizer only if the grid stays inside it.
float bounded(double exact) {
  const auto scale = static_cast<float>(exact);
  return std::max(scale > exact ? std::nextafter(scale, 0.0F) : scale, kSmallestScale);
}

}  // namespace

double Interval::magnitude() const { return std::max(std::abs(low), std::abs(high)); }

Interval Interval::hull(const Interval& other) const {
  return {std::min(low, other.low), std::max(high, other.high)};
}

Interval Interval::clamped_to(const Interval& bounds) const {
  return {std::clamp(low, bounds.low, bounds.high), std::clamp(high, bounds.low, bounds.high)};
}

Interval Grid::span() const {
  return {static_cast<double>(codes.lowest - zero_point) * scale,
          static_cast<double>(codes.highest - zero_point) * scale};
}

Grid Grid::narrowed_to(const Interval& bounds) const {
  double exact = scale;
  if (zero_point > codes.lowest) {
    exact = std::min(exact, bounds.low / static_cast<double>(codes.lowest - zero_point));
  }
  if (zero_point < codes.highest) {
    exact = std::min(exact, bounds.high / static_cast<double>(codes.highest - zero_point));
  }
  return {bounded(exact), zero_point, codes, format};
}

Quantizer as_quantizer(const Grid& grid, Ranging ranging) {
  return {.scale = Tensor::scalar(grid.scale),
          .zero_point = Tensor::scalar(static_cast<float>(grid.zero_point)),
          .codes = grid.codes,
          .axis = grid.format.empty() ? 0 : -1,
          .ranging = ranging,
          .format = grid.format};
}

Quantizer dynamic_quantizer() {
  return as_quantizer({.codes = range_of(DType::kUInt8)}, Ranging::kDynamic);
}

Grid as_grid(const Quantizer& quantizer) {
  return {quantizer.scale.item<float>(), quantizer.zero_point.item<int64_t>(), quantizer.codes,
          format_of(quantizer).is_small_float() ? quantizer.format : ""};
}

Grid fit_grid(Interval range, const NumberFormat& format) {
  range = range.hull({0, 0});
  if (range.magnitude() == 0) range = kRangeOfDeadTensor;
  const IntegerRange codes = format.codes;
  const int64_t steps = codes.highest - codes.lowest;

  if (format.symmetry == Symmetry::kSigned ||
      (format.symmetry == Symmetry::kSymmetric && range.low < 0)) {
    const int64_t positive_steps = steps / 2;
    return {bounded(range.magnitude() / static_cast<double>(positive_steps)),
            codes.highest - positive_steps, codes, format.is_small_float() ? format.name : ""};
  }
  const float scale = bounded((range.high - range.low) / static_cast<double>(steps));
  return {scale, codes.lowest + std::min<int64_t>(std::llround(-range.low / scale), steps), codes};
}

}  // namespace wring
