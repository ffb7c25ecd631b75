#include <algorithm>
#include <array>
#include <cmath>

#include "core/base/text.h"
#include "core/stats/metrics/metrics.h"

namespace wring {
namespace {

struct Registration {
  const char* name;
  MetricTraits traits;
  std::unique_ptr<Metric> (*make)(const MetricOptions&);
};

// A model that is fed rubbish still does a little better than a die: up to 20% among ten classes.
std::optional<double> near_guessing(double odds) {
  if (odds >= 1) return std::nullopt;
  return odds + std::min(0.15 * (1 - odds), 0.45 * std::sqrt(odds * (1 - odds)));
}

template <int Places>
std::optional<double> chance_among(int64_t classes) {
  return near_guessing(Places / static_cast<double>(classes));
}
std::optional<double> chance_of_auc(int64_t /*classes*/) { return 0.52; }
// What naming the commonest class everywhere can reach.
std::optional<double> chance_of_miou(int64_t classes) { return 1 / static_cast<double>(classes); }
std::optional<double> chance_of_map(int64_t /*classes*/) { return 0.005; }
std::optional<double> chance_of_wer(int64_t /*classes*/) { return 0.95; }
std::optional<double> chance_of_perplexity(int64_t classes) {
  return 0.9 * static_cast<double>(classes);
}

constexpr MetricTraits share(double ruinous_drop, decltype(MetricTraits::chance) chance = nullptr) {
  return {.needs_labels = true,
          .higher_is_better = true,
          .span = 1,
          .ruinous_drop = ruinous_drop,
          .chance = chance};
}
constexpr MetricTraits kRegression = {
    .needs_labels = true, .higher_is_better = false, .ruinous_drop = 0.5, .may_be_near_zero = true};
constexpr MetricTraits kDistance = {
    .needs_labels = false, .higher_is_better = false, .perfect = 0.0, .reads_summary = true};
constexpr MetricTraits likeness(double least) {
  return {.needs_labels = false, .higher_is_better = true, .perfect = 1.0, .span = 1 - least};
}

constexpr std::array<Registration, 16> kMetrics = {{
    {"top1", share(0.15, chance_among<1>), make_top1},
    {"top5", share(0.15, chance_among<5>), make_top5},
    {"auc", share(0.1, chance_of_auc), make_auc},
    {"perplexity",
     {.needs_labels = true,
      .higher_is_better = false,
      .labels_may_be_input = true,
      .reads_summary = true,
      .ruinous_drop = 0.25,
      .chance = chance_of_perplexity},
     make_perplexity},
    {"rmse", kRegression, make_rmse},
    {"mae", kRegression, make_mae},
    {"miou", share(0.15, chance_of_miou), make_miou},
    {"map", share(0.25, chance_of_map), make_map},
    {"wer",
     {.needs_labels = true,
      .higher_is_better = false,
      .chance = chance_of_wer,
      .ruinous_difference = 0.1},
     make_wer},
    {"kl", kDistance, make_kl},
    {"kl_p99", kDistance, make_kl_p99},
    {"agreement", likeness(0), make_agreement},
    {"cosine", likeness(-1), make_cosine},
    {"mel_distance",
     {.needs_labels = false, .higher_is_better = false, .perfect = 0.0},
     make_mel_distance},
    {"sqnr",
     {.needs_labels = false,
      .higher_is_better = true,
      .perfect = std::numeric_limits<double>::infinity(),
      .reads_all_outputs = true},
     make_sqnr},
    {"command", {.needs_labels = false}, nullptr},
}};

const Registration& find_metric(const std::string& name) {
  const auto* found = std::ranges::find(kMetrics, name, &Registration::name);
  if (found == kMetrics.end()) {
    throw InputError("unknown metric '{}'; {}", name, suggest(name, metric_names()));
  }
  return *found;
}

}  // namespace

std::vector<std::string> metric_names() {
  std::vector<std::string> names;
  names.reserve(kMetrics.size());
  for (const Registration& metric : kMetrics) names.emplace_back(metric.name);
  return names;
}

MetricTraits metric_traits(const MetricOptions& options) {
  const Registration& metric = find_metric(options.name);
  MetricTraits traits = metric.traits;
  if (metric.make == nullptr) traits.higher_is_better = options.higher_is_better;
  return traits;
}

bool is_within(double drop, double gate, double baseline) {
  // In doubles, 0.91 - 0.90 exceeds 0.01.
  return std::isfinite(drop) && drop - 1e-12 * std::abs(baseline) <= gate;
}

std::unique_ptr<Metric> make_metric(const MetricOptions& options) {
  const Registration& metric = find_metric(options.name);
  return metric.make == nullptr ? nullptr : metric.make(options);
}

}  // namespace wring
