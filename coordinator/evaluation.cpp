#include "coordinator/evaluation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/base/text.h"

namespace wring {
namespace {

// [samples, classes], perhaps with more axes of size 1.
bool looks_like_class_scores(const Tensor& output) {
  if (!is_floating(output.dtype()) || output.rank() < 2) return false;
  const Shape& shape = output.shape();
  return std::count_if(shape.begin() + 1, shape.end(), [](int64_t size) { return size > 1; }) == 1;
}

bool has_one_class_a_sample(const Dataset& data) {
  if (!data.has_labels("labels")) return false;
  const Tensor labels = data.read_labels(0).at("labels");
  return labels.rank() > 0 && labels.size() == labels.dim(0) &&
         std::ranges::all_of(labels.to_vector<double>(),
                             [](double label) { return label == std::floor(label); });
}

}  // namespace

std::vector<MetricEntry> add_default_metrics(std::vector<MetricEntry> named, const Dataset& data,
                                             const Tensors& outputs) {
  const bool none_named = named.empty();
  const auto add = [&](const std::string& name) {
    const bool is_there = std::ranges::any_of(named, [&](const MetricEntry& entry) {
      return entry.options.name == name && entry.options.output.empty();
    });
    if (!is_there) named.push_back({.options = {.name = name}});
  };
  const bool classifies = looks_like_class_scores(outputs.front());
  if (none_named && classifies && has_one_class_a_sample(data)) {
    add("top1");
    add("top5");
  }
  if (none_named || classifies) add("agreement");
  if (std::ranges::any_of(outputs, is_floating, &Tensor::dtype)) add("sqnr");
  return named;
}

std::vector<MetricOptions> options_of(const std::vector<MetricEntry>& entries) {
  std::vector<MetricOptions> options(entries.size());
  std::ranges::transform(entries, options.begin(), &MetricEntry::options);
  return options;
}

MetricResult judge(const MetricEntry& entry, const Scores& scores) {
  const double drop = metric_traits(entry.options).higher_is_better
                          ? scores.baseline - scores.compressed
                          : scores.compressed - scores.baseline;
  if (!entry.has_gate()) return {entry, scores, drop, std::nullopt};

  // In doubles, 0.91 - 0.90 exceeds 0.01.
  const double magnitude = std::abs(scores.baseline);
  const double least_drop = drop - 1e-12 * magnitude;
  const bool passed =
      std::isfinite(drop) && (!entry.max_drop || least_drop <= *entry.max_drop) &&
      (!entry.max_relative_drop || least_drop <= *entry.max_relative_drop * magnitude);
  return {entry, scores, drop, passed};
}

std::string describe_metric(const MetricEntry& entry) {
  const MetricOptions& options = entry.options;
  return options.output.empty() ? options.name : options.name + " of " + options.output;
}

std::string describe_gate(const MetricEntry& entry) {
  std::vector<std::string> gates;
  if (entry.max_drop) gates.push_back(fmt::format("max_drop {}", *entry.max_drop));
  if (entry.max_relative_drop) {
    gates.push_back(fmt::format("max_relative_drop {}", *entry.max_relative_drop));
  }
  return join(gates);
}

}  // namespace wring
