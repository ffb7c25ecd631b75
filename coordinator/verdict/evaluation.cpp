#include "coordinator/verdict/evaluation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "coordinator/verdict/default_gate.h"
#include "coordinator/verdict/output_kind.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/data/sound/sound_source.h"
#include "core/stats/metrics/metrics.h"

namespace wring {
namespace {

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

// The first heads the report. A projection may be taken for a classifier's head, so that gets a
// cosine too.
std::vector<std::string> label_free_metrics(const Model& model, const Trial& trial) {
  const OutputKind kind = output_kind(model, trial);
  if (kind == OutputKind::kLogits) return {"kl", "kl_p99", "agreement", "sqnr"};
  if (kind == OutputKind::kVoice) return {"mel_distance", "sqnr"};
  if (kind == OutputKind::kDecisions) return {"agreement", "sqnr"};
  if (kind == OutputKind::kClassScores) return {"agreement", "sqnr", "cosine"};
  if (kind == OutputKind::kScoresOrValues) return {"sqnr", "cosine", "agreement"};
  if (kind == OutputKind::kEmbedding) return {"cosine", "sqnr"};
  if (kind == OutputKind::kChosenBoxes || trial.outputs.front().size() <= trial.rows)
    return {"sqnr"};
  return {"sqnr", "cosine"};
}

// SqueezeNet pools its scores as a backbone pools its features, so labels settle it: they name
// classes of the output if they reach into its upper half.
int64_t count_labelled_classes(const Model& model, const Trial& trial, const Dataset& data) {
  const int64_t classes = count_classes(model, trial);
  if (!labels_are_classes(data, classes)) return 0;
  if (output_kind(model, trial) != OutputKind::kEmbedding) return classes;
  double greatest = 0;
  for (int64_t batch = 0; batch < data.batch_count(); ++batch) {
    const Tensor labels = data.read_labels(batch).at("labels");
    if (labels.size() > labels.dim(0)) return classes;
    greatest = std::max(greatest, std::ranges::max(labels.to_vector<double>()));
  }
  const auto width = static_cast<double>(classes);
  return 2 * greatest >= width && greatest < width ? classes : 0;
}

bool transcribes(const Trial& trial, const Dataset& data) {
  return data.has_labels(kVocabulary) &&
         scores_vocabulary(trial.outputs.front(), data.read_labels(0).at(kVocabulary));
}

std::vector<std::string> default_metrics(const Model& model, const Trial& trial,
                                         const Dataset* data, bool none_named) {
  if (output_kind(model, trial) == OutputKind::kLogits) return label_free_metrics(model, trial);
  if (!none_named) {
    if (count_classes(model, trial) == 0) return {"sqnr"};
    return {output_kind(model, trial) == OutputKind::kEmbedding ? "cosine" : "agreement", "sqnr"};
  }
  if (data != nullptr && transcribes(trial, *data)) return {"wer", "agreement", "sqnr"};
  const int64_t classes = data != nullptr ? count_labelled_classes(model, trial, *data) : 0;
  if (classes == 0) return label_free_metrics(model, trial);
  if (classes <= 5) return {"top1", "agreement", "sqnr"};
  return {"top1", "top5", "agreement", "sqnr"};
}

bool is_no_number(double score) { return std::isnan(score) || score == -HUGE_VAL; }

}  // namespace

std::vector<MetricEntry> add_default_metrics(std::vector<MetricEntry> named, const Model& model,
                                             const Trial& trial, const Dataset* data) {
  const bool has_floats = std::ranges::any_of(trial.outputs, is_floating, &Tensor::dtype);
  for (const std::string& name : default_metrics(model, trial, data, named.empty())) {
    const bool is_there = std::ranges::any_of(named, [&](const MetricEntry& entry) {
      return entry.options.name == name && entry.options.output.empty();
    });
    if (!is_there && (name != "sqnr" || has_floats)) named.push_back({.options = {.name = name}});
  }
  return named;
}

void explain_lack_of_labels(const std::vector<MetricEntry>& metrics, const Dataset& eval) {
  const auto is_chosen = [](const MetricEntry& entry) {
    return !entry.where.empty() || metric_traits(entry.options).needs_labels;
  };
  if (std::ranges::any_of(metrics, is_chosen)) return;
  log_info(eval.has_labels("labels")
               ? "data.eval: no default metric fits the labels, so the two models are only "
                 "compared; to score them, name a metric, as in `evaluate: rmse`"
               : "data.eval has no `labels`, so the two models are only compared");
}

std::vector<MetricOptions> tuning_metrics(const std::vector<MetricEntry>& named, const Model& model,
                                          const Trial& trial, const Dataset& tune) {
  if (named.empty() && labels_are_classes(tune, count_classes(model, trial)))
    return {{.name = "top1"}};
  if (named.empty() && transcribes(trial, tune)) return {{.name = "wer"}};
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
  if (entry.has_default_gate && is_no_number(scores.compressed)) {
    result.passed = false;
    return result;
  }
  if (!entry.has_gate()) return result;

  const double score = scores.compressed;
  const bool is_in_bounds =
      score >= entry.at_least.value_or(-HUGE_VAL) && score <= entry.at_most.value_or(HUGE_VAL);
  double gate = std::min(
      entry.max_drop.value_or(HUGE_VAL),
      entry.max_relative_drop ? *entry.max_relative_drop * std::abs(scores.baseline) : HUGE_VAL);
  const bool limits_drop = entry.max_drop || entry.max_relative_drop;
  result.passed = is_in_bounds && (!limits_drop || is_within(drop, gate, scores.baseline));
  // On a handful of samples, one changed answer is a large drop. A divergence counts no answers.
  result.is_excused = entry.has_default_gate && !*result.passed && result.interval &&
                      traits.perfect != 0.0 && result.interval->front() <= 0 &&
                      !is_at_chance(entry, score);
  if (result.is_excused) result.passed = true;

  const std::optional<double>& worst = traits.higher_is_better ? entry.at_least : entry.at_most;
  if (worst) gate = std::min(gate, traits.drop(scores.baseline, *worst));
  if (!std::isfinite(gate)) return result;
  result.allowed_drop = gate;
  result.gate_is_in_interval = result.interval && result.interval->front() <= gate &&
                               gate < result.interval->back() &&
                               (!entry.has_default_gate || result.is_excused);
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
  if (entry.at_least) gates.push_back(fmt::format("at_least {:g}", *entry.at_least));
  if (entry.at_most) gates.push_back(fmt::format("at_most {:g}", *entry.at_most));
  if (!entry.has_default_gate) return join(gates);
  return fmt::format("the default gate ({})", gates.empty() ? "a number" : join(gates));
}

}  // namespace wring
