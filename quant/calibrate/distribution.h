#pragma once

#include <vector>

#include "core/tensor/histogram.h"
#include "quant/formats/grid.h"
#include "quant/formats/value_weights.h"

namespace wring {

// A histogram as a density that is flat within each bin, for calibrators to search over.
class Distribution {
 public:
  // A bin of no width is one repeated value.
  struct Bin {
    Interval values;
    double share;
  };

  // What rounding onto a grid does to the values.
  struct Distortion {
    double rounding_error = 0;  // mean square, from values within the grid's span
    double clipping_error = 0;  // mean square, from the others
    double mean_shift = 0;
    double deviation_shift = 0;  // of the standard deviation
  };

  // Values outside `bounds` count as being on them. The histogram must hold a finite value.
  explicit Distribution(const Histogram& histogram, Interval bounds = Interval::everything());

  // With each value's share times its weight. The shares then add up to anything.
  Distribution weighted(const ValueWeights& weights) const;

  // In ascending order; the shares add up to 1.
  const std::vector<Bin>& bins() const { return bins_; }
  Interval range() const { return range_; }

  // The mean square.
  double energy() const;

  // The share of the values that do not exceed `limit`.
  double share_up_to(double limit) const;

  // The magnitude that `share` of the values do not exceed.
  double magnitude_quantile(double share) const;

  // The share of non-zero magnitudes in each of `count` equal bins, from 0 to the greatest.
  std::vector<double> linear_magnitudes(int count) const;

  Distortion distortion(const Grid& grid) const;

 private:
  std::vector<Bin> bins_;
  Interval range_;
};

}  // namespace wring
