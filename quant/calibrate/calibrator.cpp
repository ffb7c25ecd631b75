#include "quant/calibrate/calibrator.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/base/error.h"
#include "core/base/text.h"
#include "quant/options.h"

namespace wring {
namespace {

using ClippingLoss = std::function<double(const Interval&)>;

// The observed range, cut to magnitudes of at most `threshold`.
Interval clip(const CalibrationInput& input, double threshold) {
  return input.values.range().clamped_to({-threshold, threshold});
}

// The first of the candidates with the least loss.
Interval best_of(const std::vector<Interval>& candidates, const ClippingLoss& loss) {
  std::vector<double> losses(candidates.size());
  std::ranges::transform(candidates, losses.begin(), loss);
  return candidates[std::ranges::min_element(losses) - losses.begin()];
}

ClippingLoss squared_error(const CalibrationInput& input, double clipping_weight) {
  return [&input, clipping_weight](const Interval& range) {
    const auto distortion = input.values.distortion(fit_grid(range, input.format));
    return distortion.rounding_error + clipping_weight * distortion.clipping_error;
  };
}

// Shrinks the range by a factor: first in coarse steps down to 1/256, then finely near the best.
Interval shrink(const std::function<Interval(double)>& shrunk, const ClippingLoss& loss) {
  constexpr int kFinePerCoarse = 8;
  constexpr int kFinePerOctave = 48;
  const auto candidate = [&](int step) { return shrunk(std::exp2(-1.0 * step / kFinePerOctave)); };
  const auto best_step = [&](int first, int last, int stride) {
    std::pair<double, int> best{loss(candidate(first)), first};
    for (int step = first + stride; step <= last; step += stride) {
      best = std::min(best, {loss(candidate(step)), step});
    }
    return best.second;
  };
  const int coarse = best_step(0, 8 * kFinePerOctave, kFinePerCoarse);
  return candidate(best_step(std::max(0, coarse - kFinePerCoarse), coarse + kFinePerCoarse, 1));
}

// Searches one threshold for both ends and then, if the grid allows, each end by itself.
Interval minimize(const CalibrationInput& input, const ClippingLoss& loss) {
  const Interval all = input.values.range();
  Interval best =
      shrink([&](double factor) { return clip(input, factor * all.magnitude()); }, loss);
  if (input.format.symmetry != Symmetry::kAsymmetric || all.low >= 0 || all.high <= 0) return best;
  best = shrink([&](double factor) { return Interval{factor * all.low, best.high}; }, loss);
  return shrink([&](double factor) { return Interval{best.low, factor * all.high}; }, loss);
}

Interval min_max(const CalibrationInput& input) { return input.values.range(); }

Interval abs_max(const CalibrationInput& input) {
  const Interval all = input.values.range();
  return {all.low < 0 ? -all.magnitude() : 0, all.magnitude()};
}

Interval average(const CalibrationInput& input) {
  const TensorStats& stats = input.stats;
  if (stats.samples == 0) return input.values.range();  // each held NaN or infinity
  const auto mean = [&](const ExactSum& sum) {
    return sum.value() / static_cast<double>(stats.samples);
  };
  if (input.format.symmetry != Symmetry::kAsymmetric) {
    return clip(input, mean(stats.sample_magnitude_sum));
  }
  return Interval{mean(stats.sample_min_sum), mean(stats.sample_max_sum)}.clamped_to(
      input.values.range());
}

Interval percentile(const CalibrationInput& input) {
  return clip(input, input.values.magnitude_quantile(input.percentile / 100));
}

Interval mean_squared_error(const CalibrationInput& input) {
  return minimize(input, squared_error(input, 1));
}

Interval least_harm(const CalibrationInput& input) {
  if (input.weights == nullptr) return mean_squared_error(input);
  const Distribution weighted = input.values.weighted(*input.weights);
  return mean_squared_error({input.stats, weighted, input.format});
}

// Keeps the mean and the standard deviation, over thresholds from 100% down to 30% of the greatest.
Interval earth_movers(const CalibrationInput& input) {
  std::vector<Interval> candidates;
  for (int percent = 100; percent >= 30; percent -= 2) {
    candidates.push_back(clip(input, input.values.range().magnitude() * percent / 100));
  }
  return best_of(candidates, [&](const Interval& range) {
    const auto distortion = input.values.distortion(fit_grid(range, input.format));
    return std::abs(distortion.mean_shift) + std::abs(distortion.deviation_shift);
  });
}

Interval power_of_two_factor(const CalibrationInput& input) {
  std::vector<Interval> candidates;
  for (const double divisor : {1, 2, 4, 8}) {
    candidates.push_back(clip(input, input.values.range().magnitude() / divisor));
  }
  return best_of(candidates, squared_error(input, 1));
}

// Running totals over linear bins, from which a divergence costs one term for each level.
struct BinTotals {
  std::vector<double> share{0};
  std::vector<double> entropy_terms{0};
  std::vector<double> occupied{0};

  explicit BinTotals(const std::vector<double>& shares) {
    for (const double p : shares) {
      share.push_back(share.back() + p);
      entropy_terms.push_back(entropy_terms.back() + (p > 0 ? p * std::log(p) : 0));
      occupied.push_back(occupied.back() + (p > 0 ? 1 : 0));
    }
  }

  // KL(P || Q), where P is the first `kept` bins with all the rest added to the last of them, and Q
  // is those bins alone, flattened within each of `levels` groups. The last must be occupied.
  double divergence(int kept, int levels) const {
    const double total = share.back();
    const double clipped = total - share[kept];
    const double last = share[kept] - share[kept - 1] + clipped;
    double sum = entropy_terms[kept - 1] + last * std::log(last);
    for (int level = 0; level < levels; ++level) {
      const int begin = level * kept / levels;
      const int end = (level + 1) * kept / levels;
      const double group = share[end] - share[begin];
      if (group <= 0) continue;
      sum -= (group + (end == kept ? clipped : 0)) *
             std::log(group / (occupied[end] - occupied[begin]));
    }
    return sum / total + std::log(share[kept] / total);
  }
};

Interval kullback_leibler(const CalibrationInput& input) {
  constexpr int kBins = 2048;
  const Interval all = input.values.range();
  const BinTotals totals(input.values.linear_magnitudes(kBins));
  const auto levels = static_cast<int>(
      std::clamp(std::round(all.magnitude() / fit_grid(all, input.format).scale), 1.0, 255.0));

  // Fewer bins to a level always look closer, and one repeated value makes that decisive, so the
  // search stops at eight: half the range, at eight bits.
  std::pair<double, int> best{std::numeric_limits<double>::infinity(), kBins};
  for (int kept = std::min(8 * levels, kBins / 2); kept <= kBins; ++kept) {
    if (totals.share[kept] > totals.share[kept - 1]) {
      best = std::min(best, {totals.divergence(kept, levels), kept});
    }
  }
  return clip(input, all.magnitude() * best.second / kBins);
}

const std::vector<Calibrator>& calibrators() {
  static const std::vector<Calibrator> kCalibrators{
      {kMeasuredCalibrator, least_harm},
      {"kl", kullback_leibler},
      {"hist", percentile},
      {.name = "avg", .choose = average, .needs_sample_extremes = true},
      {"mse", mean_squared_error},
      {"emd", earth_movers},
      {"ptf", power_of_two_factor},
      {"abs_max", abs_max},
      {"min_max", min_max},
  };
  return kCalibrators;
}

}  // namespace

std::vector<std::string> calibrator_names() {
  std::vector<std::string> names;
  for (const Calibrator& calibrator : calibrators()) names.push_back(calibrator.name);
  return names;
}

const Calibrator& find_calibrator(const std::string& name) {
  for (const Calibrator& calibrator : calibrators()) {
    if (calibrator.name == name) return calibrator;
  }
  throw InputError("no calibrator is called '{}'; {}", name, suggest(name, calibrator_names()));
}

}  // namespace wring
