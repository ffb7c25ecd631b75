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

constexpr MetricTraits kScore = {.needs_labels = true, .higher_is_better = true, .span = 1};
constexpr MetricTraits kRegression = {.needs_labels = true, .higher_is_better = false};
constexpr MetricTraits likeness(double least) {
  return {.needs_labels = false, .higher_is_better = true, .perfect = 1.0, .span = 1 - least};
}

constexpr std::array<Registration, 12> kMetrics = {{
    {"top1", kScore, make_top1},
    {"top5", kScore, make_top5},
    {"auc", kScore, make_auc},
    {"perplexity",
     {.needs_labels = true, .higher_is_better = false, .labels_may_be_input = true},
     make_perplexity},
    {"rmse", kRegression, make_rmse},
    {"mae", kRegression, make_mae},
    {"miou", kScore, make_miou},
    {"map", kScore, make_map},
    {"agreement", likeness(0), make_agreement},
    {"cosine", likeness(-1), make_cosine},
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
