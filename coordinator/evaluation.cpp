#include "coordinator/evaluation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/base/log.h"
#include "core/base/text.h"

namespace wring {
namespace {

bool is_image(const std::pair<const std::string, Tensor>& input) {
  return input.second.rank() == 4;
}

bool suppresses_boxes(const Model& model) {
  bool found = false;
  for_each_node(model.graph, [&](const Node& node) { found |= node.op == "NonMaxSuppression"; });
  return found;
}

// The number of classes that the first output may score for each sample, or 0. A detector's rows
// do not, nor does a signal whose length varies or is its input's.
int64_t count_classes(const Model& model, const Trial& trial) {
  const Tensor& output = trial.outputs.front();
  if (!is_floating(output.dtype()) || output.rank() == 0 || suppresses_boxes(model)) return 0;
  // A model made for one sample may have dropped the batch axis.
  const int64_t first = output.rank() == 1 && trial.rows == 1 ? 0 : 1;
  if (first == 1 && output.dim(0) != trial.rows) return 0;

  const int64_t classes = output.size() / trial.rows;
  const auto axis = std::find(output.shape().begin() + first, output.shape().end(), classes);
  if (classes < 2 || axis == output.shape().end()) return 0;
  const std::optional<Shape> declared = known_shape(model, model.graph.outputs.front());
  const bool varies = declared && std::ssize(*declared) == output.rank() &&
                      declared->at(axis - output.shape().begin()) < 0;
  const bool mirrors_input = std::ranges::any_of(trial.inputs, [&](const auto& input) {
    return is_floating(input.second.dtype()) && input.second.shape() == output.shape();
  });
  return varies || mirrors_input ? 0 : classes;
}

// Whether the first batch's labels give each sample one class, as a number or as a one-hot row.
bool labels_are_classes(const Dataset& data, int64_t classes) {
  if (classes == 0 || !data.has_labels("labels")) return false;
  const Tensor labels = data.read_labels(0).at("labels");
  const std::vector<double> values = labels.to_vector<double>();
  if (labels.rank() == 2 && labels.dim(1) == classes) {
    return std::ranges::count(values, 1.0) == labels.dim(0) &&
           std::ranges::count(values, 0.0) == labels.size() - labels.dim(0);
  }
  return labels.rank() > 0 && labels.size() == labels.dim(0) &&
         std::ranges::all_of(values, [](double label) { return label == std::floor(label); });
}

bool is_accuracy(const std::vector<MetricEntry>& named) {
  return !named.empty() && named.front().options.name.starts_with("top");
}

// Regressed values and embeddings have the shape of class scores, so agreement comes before sqnr
// only where an image suggests a classifier.
std::vector<std::string> label_free_metrics(const Model& model, const Trial& trial) {
  const int64_t classes = count_classes(model, trial);
  const Tensor& output = trial.outputs.front();
  if (!is_floating(output.dtype())) return {"agreement", "sqnr"};
  if (classes > 0 && std::ranges::any_of(trial.inputs, is_image)) return {"agreement", "sqnr"};
  if (classes > 0) return {"sqnr", "cosine", "agreement"};
  if (output.size() > trial.rows && !suppresses_boxes(model)) return {"sqnr", "cosine"};
  return {"sqnr"};
}

// The first heads the report.
std::vector<std::string> default_metrics(const Model& model, const Trial& trial,
                                         const Dataset& data, bool none_named) {
  const int64_t classes = count_classes(model, trial);
  if (!none_named) {
    if (classes == 0) return {"sqnr"};
    return {"agreement", "sqnr"};
  }
  if (labels_are_classes(data, classes)) {
    if (classes <= 5) return {"top1", "agreement", "sqnr"};
    return {"top1", "top5", "agreement", "sqnr"};
  }
  log_info(data.has_labels("labels")
               ? "data.eval: no default metric fits the labels, so the two models are only "
                 "compared; to score them, name a metric, as in `evaluate: rmse`"
               : "data.eval has no `labels`, so the two models are only compared");
  return label_free_metrics(model, trial);
}

}  // namespace

std::vector<MetricEntry> add_default_metrics(std::vector<MetricEntry> named, const Model& model,
                                             const Trial& trial, const Dataset& data) {
  const bool has_floats = std::ranges::any_of(trial.outputs, is_floating, &Tensor::dtype);
  for (const std::string& name : default_metrics(model, trial, data, named.empty())) {
    const bool is_there = std::ranges::any_of(named, [&](const MetricEntry& entry) {
      return entry.options.name == name && entry.options.output.empty();
    });
    if (!is_there && (name != "sqnr" || has_floats)) named.push_back({.options = {.name = name}});
  }
  return named;
}

std::vector<MetricOptions> tuning_metrics(const std::vector<MetricEntry>& named, const Model& model,
                                          const Trial& trial, const Dataset& tune) {
  if (named.empty() && labels_are_classes(tune, count_classes(model, trial)))
    return {{.name = "top1"}};
  std::vector<MetricOptions> metrics;
  for (const MetricEntry& entry : named) {
    const MetricTraits traits = metric_traits(entry.options);
    const bool has_labels = traits.labels_may_be_input || tune.has_labels(entry.options.labels);
    if (entry.needs_data() && (has_labels || !traits.needs_labels))
      metrics.push_back(entry.options);
  }
  return metrics;
}

MetricOptions choose_scoring_metric(const std::vector<MetricEntry>& named, const Model& model,
                                    const Trial& trial, const Dataset& data) {
  const std::vector<MetricOptions> possible = tuning_metrics(named, model, trial, data);
  // The drop in a classifier's accuracy is at most its disagreement with the original.
  if (is_accuracy(named) && !data.has_labels(named.front().options.labels)) {
    return {.name = "agreement", .output = named.front().options.output};
  }
  if (!possible.empty()) return possible.front();
  return {.name = label_free_metrics(model, trial).front()};
}

void require_unit_of_budget(const std::vector<MetricEntry>& named, const MetricOptions& chosen) {
  const std::string wanted = named.empty() ? chosen.name : named.front().options.name;
  if (wanted == "sqnr" || wanted == "command") {
    throw InputError(
        "a step's `max_drop` needs a metric that has a drop on these samples, and {} has none; "
        "name a metric first under `evaluate` or `metrics`, such as agreement, cosine, or with "
        "labels top1",
        wanted);
  }
  if (chosen.name == wanted || is_accuracy(named)) return;
  throw InputError(
      "a step's `max_drop` is a drop in {}, which needs labels, and these samples have no '{}'; "
      "add them, or give labelled `tune` data",
      wanted, named.front().options.labels);
}

std::vector<MetricOptions> options_of(const std::vector<MetricEntry>& entries) {
  std::vector<MetricOptions> options(entries.size());
  std::ranges::transform(entries, options.begin(), &MetricEntry::options);
  return options;
}

MetricResult judge(const MetricEntry& entry, const Scores& scores) {
  const MetricTraits traits = metric_traits(entry.options);
  const double drop = traits.drop(scores.baseline, scores.compressed);
  MetricResult result{entry, scores, drop};
  if (scores.margin) {
    // Nothing is more like the original than the original.
    const double least = traits.perfect ? 0 : -traits.span;
    result.interval = {std::max(drop - *scores.margin, least),
                       std::min(drop + *scores.margin, traits.span)};
  }
  if (!entry.has_gate()) return result;

  const double gate = std::min(
      entry.max_drop.value_or(HUGE_VAL),
      entry.max_relative_drop ? *entry.max_relative_drop * std::abs(scores.baseline) : HUGE_VAL);
  result.allowed_drop = gate;
  result.passed = is_within(drop, gate, scores.baseline);
  result.gate_is_in_interval =
      result.interval && result.interval->front() <= gate && gate < result.interval->back();
  return result;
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
