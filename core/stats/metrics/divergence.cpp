// kl and kl_p99: how far each position's distribution is from the original model's.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/stats/metrics/classes.h"
#include "core/stats/metrics/logit_summary.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr const char* kPositions = "positions";
constexpr const char* kDivergences = "divergences";

// A model that ends in Softmax gives these, and no logits would all look so.
bool holds_probabilities(const Tensor& rows) {
  constexpr double kSlack = 0.02;
  for (int64_t row = 0; row < rows.dim(0); ++row) {
    const std::span<const float> scores = row_of(rows, row);
    if (std::ranges::any_of(scores, [](float score) { return score < 0 || score > 1; }) ||
        std::abs(std::accumulate(scores.begin(), scores.end(), 0.0) - 1) > kSlack) {
      return false;
    }
  }
  return true;
}

// A quantized probability may be zero, which would be infinitely far from any other.
Tensor logits_of(const Tensor& probabilities) {
  constexpr double kLeastProbability = 1e-9;
  return map(MapOp::kLog, map(MapOp::kClamp, probabilities, MapScalars{kLeastProbability, 1}));
}

Tensor summary_of_distributions(const MetricOutput& output, const ClassLayout& layout) {
  const Tensor reference = layout.scores(output.reference);
  if (holds_probabilities(reference)) {
    return summarize_logits(logits_of(layout.scores(output.value)), logits_of(reference)).of_value;
  }
  return output.summary.defined()
             ? output.summary
             : summarize_logits(layout.scores(output.value), reference).of_value;
}

class Divergence : public Metric {
 public:
  using Metric::Metric;

  void add(const MetricInput& batch, MetricState& state) const final {
    const MetricOutput& output = batch.output();
    if (!is_comparable(output, state) || output.value.size() == 0) return;
    const ClassLayout layout = ClassLayout::of({.samples = batch.samples, .outputs = {output}});
    if (layout.columns < 2) {
      throw InputError(
          "output '{}' is {} {}, and holds no scores of several classes; name another with "
          "`output`, or use agreement, cosine or sqnr",
          output.name, name_of(output.value.dtype()), to_string(output.value.shape()));
    }
    const std::vector<double> divergences =
        summary_column(summary_of_distributions(output, layout), kDivergence);
    const Counted counted(batch, layout.positions);
    for (size_t position = 0; position < divergences.size(); ++position) {
      if (!counted[position] || std::isnan(divergences[position])) continue;
      ++state.counts[kPositions];
      add_position(divergences[position], state);
    }
  }

  void warn(const MetricState& state) const final { warn_of_incomparable(options().name, state); }

 private:
  virtual void add_position(double divergence, MetricState& state) const = 0;
};

class MeanDivergence final : public Divergence {
 public:
  using Divergence::Divergence;

  double result(const MetricState& state) const override {
    if (std::isnan(state.sum(kDivergences))) return HUGE_VAL;
    return average(state.sum(kDivergences), state.count(kPositions));
  }

 private:
  void add_position(double divergence, MetricState& state) const override {
    state.sums[kDivergences].add(divergence);
  }
};

// Divergences are counted by the leading bits of their float32, in bins under 1% wide.
class TailDivergence final : public Divergence {
 public:
  using Divergence::Divergence;

  double result(const MetricState& state) const override { return quantile(state, kShareBelow); }

  // Leaving out one run moves a quantile by jumps, so the share of positions above it varies
  // instead, and that share's margin is read back off the distribution, as Woodruff does.
  std::function<double(const MetricState&)> smooth_figure(const MetricState& whole) const override {
    return [last = bin_of(result(whole))](const MetricState& part) {
      int64_t above = 0;
      for (const auto& [bin, count] : part.tally(kDivergences)) above += bin > last ? count : 0;
      return average(static_cast<double>(above), part.count(kPositions));
    };
  }

  double resolution(const MetricState& state) const override {
    return average(1, state.count(kPositions));
  }

  double margin_from(double margin, const MetricState& whole) const override {
    const double middle = result(whole);
    return std::max(quantile(whole, std::min(kShareBelow + margin, 1.0)) - middle,
                    middle - quantile(whole, std::max(kShareBelow - margin, 0.0)));
  }

 private:
  static constexpr double kShareBelow = 0.99;
  static constexpr unsigned kDroppedBits = 16;

  static int64_t bin_of(double divergence) {
    return std::bit_cast<uint32_t>(std::abs(static_cast<float>(divergence))) >> kDroppedBits;
  }

  static double middle_of(int64_t bin) {
    const auto least = static_cast<uint32_t>(bin) << kDroppedBits;
    const bool is_exact = bin == 0 || bin == bin_of(HUGE_VAL);
    return std::bit_cast<float>(is_exact ? least : least + (1U << (kDroppedBits - 1)));
  }

  // The least divergence that `share` of the positions do not exceed.
  static double quantile(const MetricState& state, double share) {
    double wanted = share * static_cast<double>(state.count(kPositions));
    for (const auto& [bin, count] : state.tally(kDivergences)) {
      wanted -= static_cast<double>(count);
      if (wanted <= 0) return middle_of(bin);
    }
    return kNotANumber;
  }

  void add_position(double divergence, MetricState& state) const override {
    ++state.tallies[kDivergences][bin_of(divergence)];
  }
};

}  // namespace

std::unique_ptr<Metric> make_kl(const MetricOptions& options) {
  return std::make_unique<MeanDivergence>(options);
}
std::unique_ptr<Metric> make_kl_p99(const MetricOptions& options) {
  return std::make_unique<TailDivergence>(options);
}

}  // namespace wring
