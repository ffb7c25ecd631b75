#include "quant/transform/smoothing.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/base/arithmetic.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/calibrate/activation_grids.h"

namespace wring {
namespace {

constexpr int kAlphaSteps = 10;
// Of the error without smoothing. A smaller gain may be the estimate's own noise.
constexpr double kWorthwhileError = 0.7;
// A channel counts as no smaller than this many times the median one. The first keeps one that
// was small by chance from being stretched; the second leaves all but the outliers alone.
constexpr float kLowFloor = 1.0F / 16;
constexpr float kHighFloor = 1.5F;
// Where channels have bursts, it may also have to leave room for another's.
constexpr std::array kBurstFloors{3.0F, 6.0F};
// An extreme is a burst if it lies this many times as far out as an exponential tail would put it.
constexpr double kBurstReach = 2;
// The largest cause nearly all the error.
constexpr size_t kMostBursts = 64;
// Outliers no longer set the step, so less of them is worth cutting: as for a grid this much finer.
constexpr int kBitsGained = 2;
// Of a layer's output channels, to estimate the weights' error from.
constexpr int64_t kMostFilters = 256;

struct Strength {
  double alpha;
  float floor;
};

// Of those that are not zero.
float median(std::vector<float> magnitudes) {
  std::erase(magnitudes, 0);
  std::ranges::sort(magnitudes);
  return magnitudes.empty() ? 0 : magnitudes[magnitudes.size() / 2];
}

// [groups, outputs, inputs], none negative, as [groups, outputs, blocks].
Tensor reduce_blocks(ReduceOp op, const Tensor& x, int64_t block) {
  if (block <= 0) return reduce(op, x, {2});
  const Tensor filled =
      pad(x, {0, 0, 0}, {0, 0, round_up(x.dim(2), block) - x.dim(2)}, Tensor::scalar(0.0F));
  return reduce(op, reshape(filled, {x.dim(0), x.dim(1), -1, block}), {3}, false);
}

// Estimates the squared error that rounding a tensor and its readers' weights leaves in their
// outputs, taking each rounding as independent and uniform noise. A few filters with outlying
// outputs must not decide for all, so those count for less.
class ErrorModel {
 public:
  ErrorModel(const SmoothingSite& site, const SmoothingProblem& problem, const TensorStats& stats,
             const Interval& kept)
      : format_(problem.activations.at(site.tensor).format),
        count_(static_cast<double>(stats.values_per_channel)),
        nonzero_share_(1 - static_cast<double>(stats.histogram.zeros) /
                               static_cast<double>(finite_count(stats.histogram))) {
    for (size_t channel = 0; channel < stats.channel_sums.size(); ++channel) {
      ranges_.push_back(
          Interval{stats.channel_minima[channel], stats.channel_maxima[channel]}.clamped_to(kept));
      magnitudes_.push_back(static_cast<float>(ranges_.back().magnitude()));
      powers_.push_back(stats.channel_square_sums[channel].value() / count_);
      means_.push_back(stats.channel_sums[channel].value() / count_);
      // Bias correction removes what the mean contributes.
      const double corrected = problem.corrects_bias ? std::pow(means_.back(), 2) : 0;
      variances_.push_back(std::max(0.0, powers_.back() - corrected));
    }
    weight_magnitudes_.resize(ranges_.size());
    weight_energies_.resize(ranges_.size());
    for (const Node* reader : site.readers) {
      add_reader(grouped_weights(*reader, *problem.index.constant(reader->inputs[1])),
                 problem.layers.at(reader));
    }
    typical_magnitude_ = median(magnitudes_);
    typical_weight_ = median(weight_magnitudes_);
    if (format_) find_bursts();
  }

  bool has_bursts() const { return !bursts_.empty(); }

  // Empty if the tensor or the weights are all zero.
  std::vector<float> factors(const Strength& strength) const {
    std::vector<float> result;
    for (size_t channel = 0; channel < ranges_.size(); ++channel) {
      const float value = std::max(magnitudes_[channel], typical_magnitude_ * strength.floor);
      const float weight = std::max(weight_magnitudes_[channel], typical_weight_ * kLowFloor);
      result.push_back(static_cast<float>(std::pow(value, strength.alpha) /
                                          std::pow(weight, 1 - strength.alpha)));
      if (!std::isnormal(result.back())) return {};
    }
    return result;
  }

  Interval range(const std::vector<float>& factors) const {
    Interval all;
    for (size_t channel = 0; channel < ranges_.size(); ++channel) {
      const Interval& own = ranges_[channel];
      all = all.hull({own.low / factors[channel], own.high / factors[channel]});
    }
    return all;
  }

  double error(const std::vector<float>& factors) const {
    double total = format_ ? activation_error(factors) : 0;
    std::vector<float> variances(factors.size());
    for (size_t channel = 0; channel < factors.size(); ++channel) {
      variances[channel] = static_cast<float>(variances_[channel] / std::pow(factors[channel], 2));
    }
    for (const Reader& reader : readers_) {
      const Shape by_group{reader.peaks.dim(0), 1, reader.peaks.dim(2)};
      Tensor ranges =
          reduce_blocks(ReduceOp::kMax, reader.peaks * Tensor::of(by_group, factors), reader.block);
      if (reader.block == NumberFormat::kWholeTensor) {
        ranges = broadcast_to(reduce(ReduceOp::kMax, ranges, {0, 1}), ranges.shape());
      }
      const Tensor errors =
          ranges * ranges *
          reduce_blocks(ReduceOp::kSum, Tensor::of(by_group, variances), reader.block);
      total += reader.noise * reduce(ReduceOp::kSum, errors, {0, 1, 2}).item<double>();
    }
    return total;
  }

 private:
  struct Reader {
    Tensor peaks;  // greatest magnitudes, as [groups, some outputs of a group, inputs of a group]
    int64_t block;
    double noise;  // for a range and an input variance of 1, over the filters that one stands for
  };

  // A channel that is quiet but for a few samples, as one that detects something rare is.
  struct Burst {
    double peak;
    double variance;
  };

  double activation_error(const std::vector<float>& factors) const {
    const Grid grid = fit_grid(range(factors), *format_);
    const double step = grid.scale;
    double total = 0;
    for (size_t channel = 0; channel < factors.size(); ++channel) {
      const double noise = nonzero_share_ * step * step * std::pow(factors[channel], 2) / 12;
      total += weight_energies_[channel] * (std::min(noise, powers_[channel]) +
                                            unseen_error(channel, factors[channel], grid.span()));
      total += weight_energies_[channel] * burst_error(factors[channel], grid.span());
    }
    return total;
  }

  void find_bursts() {
    const double reach = kBurstReach * std::log(count_ + 1);
    for (size_t channel = 0; channel < ranges_.size(); ++channel) {
      const Interval& own = ranges_[channel];
      const double peak = own.high > -own.low ? own.high : own.low;
      const double variance = powers_[channel] - std::pow(means_[channel], 2);
      if (variance > 0 &&
          std::abs(peak) - std::abs(means_[channel]) > reach * std::sqrt(variance)) {
        bursts_.push_back({peak, variance});
      }
    }
    std::ranges::stable_sort(bursts_, std::greater(),
                             [](const Burst& burst) { return std::abs(burst.peak); });
    bursts_.resize(std::min(bursts_.size(), kMostBursts));
  }

  // From clipping bursts in new data. Which channels had them is the calibration samples' chance,
  // so each is taken to come again in any channel.
  double burst_error(double factor, const Interval& span) const {
    double total = 0;
    for (const Burst& burst : bursts_) {
      const double limit = factor * (burst.peak > 0 ? span.high : span.low);
      const double clipped_share = std::max(0.0, 1 - limit / burst.peak);
      total += burst.variance * clipped_share * clipped_share;
    }
    return total / static_cast<double>(ranges_.size());
  }

  // From clipping values beyond those that were seen, if the channel's tails are exponential.
  double unseen_error(size_t channel, double factor, const Interval& span) const {
    const auto tail = [&](double extreme, double limit) {
      const double decay = std::abs(extreme - means_[channel]) / std::log(count_ + 1);
      const double room = std::abs(limit * factor - extreme);
      return decay > 0 && extreme != 0 ? 2 * decay * decay / count_ * std::exp(-room / decay) : 0;
    };
    return tail(ranges_[channel].low, span.low) + tail(ranges_[channel].high, span.high);
  }

  // Scales down each filter whose output is larger than the median one's, to that size.
  Tensor discount_outliers(const Tensor& weights) const {
    const Tensor powers =
        cast(Tensor::of({weights.dim(0), 1, weights.dim(2), 1}, powers_), DType::kFloat32);
    const Tensor sizes =
        map(MapOp::kSqrt, reduce(ReduceOp::kSum, map(MapOp::kSquare, weights) * powers, {2, 3}));
    const float typical = std::max(median(sizes.to_vector<float>()), kSmallestScale);
    return weights / map(MapOp::kMax, sizes * (1.0 / typical), Tensor::scalar(1.0F));
  }

  void add_reader(const Tensor& all, const NumberFormat& format) {
    const bool per_channel = !format.is_per_tensor();
    const int64_t limit = (format.codes.highest - format.codes.lowest) / 2;
    const Tensor weights = per_channel ? discount_outliers(all) : all;
    // With a grid for each filter, a weight is large only beside the others of its own.
    const Tensor shares =
        per_channel ? weights / (reduce(ReduceOp::kAbsMax, weights, {2, 3}) + kSmallestScale)
                    : weights;
    const auto magnitudes = reduce(ReduceOp::kAbsMax, shares, {1, 3}).to_vector<float>();
    const auto energies = sum_of_squares(weights, {1, 3}).to_vector<float>();
    for (size_t channel = 0; channel < magnitudes.size(); ++channel) {
      weight_magnitudes_[channel] = std::max(weight_magnitudes_[channel], magnitudes[channel]);
      weight_energies_[channel] += energies[channel];
    }
    const int64_t filters = weights.dim(1);
    const int64_t stride = divide_up(filters, kMostFilters);
    const Tensor some = slice(weights, 1, 0, divide_up(filters, stride), stride);
    readers_.push_back({row_major(reduce(ReduceOp::kAbsMax, some, {3}, false)), format.block,
                        static_cast<double>(filters * weights.dim(3)) /
                            static_cast<double>(12 * limit * limit * some.dim(1))});
  }

  std::optional<NumberFormat> format_;  // of the tensor, unless it stays float
  double count_;                        // of each channel's values
  double nonzero_share_;
  float typical_magnitude_ = 0;
  float typical_weight_ = 0;
  std::vector<Reader> readers_;
  std::vector<Burst> bursts_;
  // By channel.
  std::vector<Interval> ranges_;
  std::vector<float> magnitudes_;
  std::vector<double> means_;
  std::vector<double> powers_;
  std::vector<double> variances_;
  std::vector<float> weight_magnitudes_;
  std::vector<double> weight_energies_;
};

std::optional<Strength> best_strength(const ErrorModel& errors, size_t channels) {
  std::optional<Strength> best;
  double least = kWorthwhileError * errors.error(std::vector<float>(channels, 1));
  std::vector<float> floors{kHighFloor, kLowFloor};
  if (errors.has_bursts()) floors.insert(floors.end(), kBurstFloors.begin(), kBurstFloors.end());
  for (const float floor : floors) {
    for (int step = kAlphaSteps; step >= kAlphaSteps / 3; --step) {
      const Strength strength{static_cast<double>(step) / kAlphaSteps, floor};
      const std::vector<float> factors = errors.factors(strength);
      if (factors.empty()) continue;
      if (const double error = errors.error(factors); error < least) {
        least = error;
        best = strength;
      }
    }
  }
  return best;
}

enum ChoicePart : uint8_t { kFactors, kAlpha, kLow, kHigh };

// Those parts, the last two being the smoothed tensor's range; or nothing, to leave it alone.
Tensors choose_factors(const SmoothingSite& site, const SmoothingProblem& problem,
                       const Observations& seen) {
  const TensorStats* stats = seen.by_channel(site.tensor, site.axis);
  if (stats == nullptr || !has_channel_spread(*stats) || !unfitness(*stats).empty()) return {};
  const SmoothingProblem::Activation& activation = problem.activations.at(site.tensor);
  const ErrorModel errors(
      site, problem, *stats,
      activation.format ? activation.kept(kBitsGained) : Interval::everything());
  const std::optional<double>& alpha = problem.options.alpha;
  const std::optional<Strength> strength =
      alpha ? Strength{*alpha, kLowFloor} : best_strength(errors, stats->channel_sums.size());
  const std::vector<float> factors = strength ? errors.factors(*strength) : std::vector<float>();
  if (factors.empty()) return {};
  const auto [low, high] = errors.range(factors);
  return {Tensor::of(factors), Tensor::scalar(strength->alpha), Tensor::scalar(low),
          Tensor::scalar(high)};
}

// The extremes and the channels' sums, which is all that is read once the range is settled.
TensorStats divided(const TensorStats& stats, const std::vector<float>& factors) {
  const Tensor extremes = concatenate({unsqueeze(Tensor::of(stats.channel_minima), 0),
                                       unsqueeze(Tensor::of(stats.channel_maxima), 0)},
                                      0);
  TensorStats result = stats_of(extremes / Tensor::of(factors));
  result.values_per_channel = stats.values_per_channel;
  result.extent_sums = stats.extent_sums;
  result.channel_sums.resize(factors.size());
  for (size_t channel = 0; channel < factors.size(); ++channel) {
    result.channel_sums[channel].add(stats.channel_sums[channel].value() / factors[channel]);
  }
  return result;
}

}  // namespace

Smoothed smooth(const SmoothingProblem& problem, const Divide& divide, Observations& seen) {
  if (problem.options.scope == Smoothing::kNone) return {problem.model};
  const std::vector<SmoothingSite> sites = find_smoothing_sites(problem);
  const std::vector<Tensors> choices = divide("smoothing", std::ssize(sites), [&](int64_t at) {
    return choose_factors(sites[at], problem, seen);
  });

  Smoothed result;
  ChannelScaler scaler(problem.model, problem.index);
  for (size_t at = 0; at < sites.size(); ++at) {
    const SmoothingSite& site = sites[at];
    const Tensors& choice = choices[at];
    if (choice.empty()) continue;
    const std::vector<float> factors = choice[kFactors].to_vector<float>();
    for (const Node* reader : site.readers) {
      result.remarks[reader->name] = fmt::format(
          "smoothed with alpha {}{}", choice[kAlpha].item<double>(), site.fold ? "" : ", by a Mul");
    }
    std::string tensor = site.tensor;
    if (site.fold) {
      scaler.divide(*site.fold, factors);
    } else {
      const Node mul = scaler.divide_input(site.readers, factors);
      result.added_nodes.push_back(mul.name);
      tensor = mul.outputs[0];
    }
    seen.stats[tensor] = divided(seen.stats.at(site.tensor), factors);
    seen.channel_axes[tensor] = site.axis;
    seen.ranges[tensor] = {choice[kLow].item<double>(), choice[kHigh].item<double>()};
  }
  result.model = std::move(scaler).finish();
  return result;
}

}  // namespace wring
