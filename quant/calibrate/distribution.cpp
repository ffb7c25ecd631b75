#include "quant/calibrate/distribution.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/stats/tensor_stats.h"

namespace wring {
namespace {

constexpr int kNegativeOctave = Histogram::kOctaves / 2;

Interval bin_values(int octave, int bin) {
  constexpr int kDroppedBits = 23 - Histogram::kMantissaBits;
  const auto key =
      static_cast<uint32_t>((octave % kNegativeOctave) * Histogram::kBinsPerOctave + bin);
  const double near = std::bit_cast<float>(key << kDroppedBits);
  const double far = std::bit_cast<float>((key + 1) << kDroppedBits);
  return octave < kNegativeOctave ? Interval{near, far} : Interval{-far, -near};
}

Interval magnitudes(const Interval& values) {
  return values.high <= 0 ? Interval{-values.high, -values.low} : values;
}

// The part of a bin that is at most `limit`.
double part_below(const Interval& values, double limit) {
  if (limit >= values.high) return 1;
  return limit <= values.low ? 0 : (limit - values.low) / (values.high - values.low);
}

double square(double x) { return x * x; }

double mean_square(const Interval& values) {
  return square((values.low + values.high) / 2) + square(values.high - values.low) / 12;
}

}  // namespace

Distribution::Distribution(const Histogram& histogram, Interval bounds)
    : range_(Interval{histogram.min, histogram.max}.clamped_to(bounds)) {
  const auto total = static_cast<double>(finite_count(histogram));
  const auto add = [&](Interval values, int64_t count) {
    if (count > 0) bins_.push_back({values.clamped_to(range_), static_cast<double>(count) / total});
  };
  add({0, 0}, histogram.zeros);
  for (const auto& [octave, counts] : histogram.octaves) {
    for (int bin = 0; bin < Histogram::kBinsPerOctave; ++bin) {
      add(bin_values(octave, bin), counts[bin]);
    }
  }
  std::ranges::stable_sort(bins_, {},
                           [](const Bin& bin) { return bin.values.low + bin.values.high; });
}

Distribution Distribution::weighted(const ValueWeights& weights) const {
  Distribution result = *this;
  for (Bin& bin : result.bins_)
    bin.share *= weights.weight_of(std::midpoint(bin.values.low, bin.values.high));
  return result;
}

double Distribution::energy() const {
  double total = 0;
  for (const Bin& bin : bins_) total += bin.share * mean_square(bin.values);
  return total;
}

double Distribution::share_up_to(double limit) const {
  double share = 0;
  for (const Bin& bin : bins_) share += bin.share * part_below(bin.values, limit);
  return share;
}

double Distribution::magnitude_quantile(double share) const {
  Interval search{0, range_.magnitude()};
  // Counted from the top, where a share such as 1e-7 is not lost in rounding.
  for (int halving = 0; halving < 48; ++halving) {
    const double middle = (search.low + search.high) / 2;
    double above = 0;
    for (const Bin& bin : bins_)
      above += bin.share * (1 - part_below(magnitudes(bin.values), middle));
    (above > 1 - share ? search.low : search.high) = middle;
  }
  return search.high;
}

std::vector<double> Distribution::linear_magnitudes(int count) const {
  std::vector<double> shares(count);
  const double width = range_.magnitude() / count;
  for (const Bin& bin : bins_) {
    const Interval values = magnitudes(bin.values);
    if (values.high == 0) continue;
    double placed = 0;
    for (int i = std::min(static_cast<int>(values.low / width), count - 1); placed < 1; ++i) {
      const double below = i == count - 1 ? 1 : part_below(values, (i + 1) * width);
      shares[i] += bin.share * (below - placed);
      placed = below;
    }
  }
  return shares;
}

Distribution::Distortion Distribution::distortion(const Grid& grid) const {
  Distortion result;
  const Interval span = grid.span();
  const double step = grid.scale;
  double mean = 0;
  double power = 0;
  double rounded_power = 0;

  // Walks the bins and the grid's levels together, cutting each bin where the level changes.
  int64_t code = grid.codes.lowest - grid.zero_point;
  const int64_t last_code = grid.codes.highest - grid.zero_point;
  const auto boundary = [&] { return (static_cast<double>(code) + 0.5) * step; };
  for (const Bin& bin : bins_) {
    while (code < last_code && boundary() <= bin.values.low) ++code;
    Interval piece{bin.values.low, bin.values.low};
    for (double placed = 0; placed < 1;) {
      const bool is_cut = code < last_code && boundary() < bin.values.high;
      piece = {piece.high, is_cut ? boundary() : bin.values.high};
      const double below = is_cut ? part_below(bin.values, piece.high) : 1;
      const double share = bin.share * (below - placed);
      const double level = static_cast<double>(code) * step;
      const double middle = (piece.low + piece.high) / 2;
      const bool is_clipped = middle < span.low - step / 2 || middle > span.high + step / 2;

      (is_clipped ? result.clipping_error : result.rounding_error) +=
          share * mean_square({piece.low - level, piece.high - level});
      result.mean_shift += share * (level - middle);
      mean += share * middle;
      power += share * mean_square(piece);
      rounded_power += share * square(level);
      placed = below;
      if (is_cut) ++code;
    }
  }
  const auto deviation = [](double mean_of_squares, double average) {
    return std::sqrt(std::max(0.0, mean_of_squares - square(average)));
  };
  result.deviation_shift =
      deviation(rounded_power, mean + result.mean_shift) - deviation(power, mean);
  return result;
}

}  // namespace wring
