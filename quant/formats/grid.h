#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "core/graph/quantizer.h"

namespace wring {

struct Interval {
  double low = 0;
  double high = 0;

  static constexpr Interval everything() {
    return {-std::numeric_limits<double>::infinity(), std::numeric_limits<double>::infinity()};
  }
  double magnitude() const;
  Interval hull(const Interval& other) const;
  Interval clamped_to(const Interval& bounds) const;
  bool operator==(const Interval&) const = default;
};

// Code c stands for (c - zero_point) * scale.
struct Grid {
  float scale = 1;
  int64_t zero_point = 0;
  IntegerRange codes{};
  std::string format;  // a small float's name, whose codes are not only the whole ones

  Interval span() const;
  // With a scale no larger than lets its span lie within `bounds`. Those hold zero, and are zero
  // only at an end where the span is.
  Grid narrowed_to(const Interval& bounds) const;
};

// A grid for a whole tensor, in the graph's form and back.
Quantizer as_quantizer(const Grid& grid, Ranging ranging);
Grid as_grid(const Quantizer& quantizer);

// One whose 8-bit grid is fitted to each input as the model runs.
Quantizer dynamic_quantizer();

// Training makes no scale larger, so that every value on a grid is finite.
inline constexpr float kLargestScale = 1e30F;

// For an activation: the finest grid that holds zero exactly and covers `range` to
// within half a step. Its scale is finite and positive for any finite range, an empty one included.
Grid fit_grid(Interval range, const NumberFormat& format);

}  // namespace wring
