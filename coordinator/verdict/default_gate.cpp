#include "coordinator/verdict/default_gate.h"

#include <algorithm>

#include "core/stats/metrics/classes.h"
#include "core/tensor/finite.h"
#include "core/tensor/layout.h"
#include "quant/layer.h"

namespace wring {
namespace {

constexpr int64_t kFewestToShowChance = 20;

// In decibels. Under the first, the outputs have little to do with the original's.
constexpr double kLeastSqnr = 3;
constexpr double kLeastSqnrOfPart = 6;
constexpr double kLeastSqnrOfValues = 12;
constexpr double kLeastCosine = 0.95;
constexpr double kLeastAgreement = 0.7;
// Beyond them, a decoder's caches would fill the report.
constexpr size_t kMostOutputsGated = 8;
// Many of the best scores of a token or a frame are near ties.
constexpr double kLeastTokenAgreement = 0.5;
// In nats: on the original's own text, perplexity nearly triples.
constexpr double kMostDivergence = 1;
// In decibels.
constexpr double kMostMelDistance = 6;

MetricEntry& entry_named(std::vector<MetricEntry>& metrics, const std::string& name) {
  auto entry = std::ranges::find_if(metrics, [&](const MetricEntry& each) {
    return each.options.name == name && each.options.output.empty();
  });
  if (entry == metrics.end()) entry = metrics.insert(entry, {.options = {.name = name}});
  return *entry;
}

void require_at_least(std::vector<MetricEntry>& metrics, const std::string& name, double least) {
  entry_named(metrics, name).at_least = least;
}

void gate_by_likeness(std::vector<MetricEntry>& metrics, OutputKind kind) {
  switch (kind) {
    case OutputKind::kClassScores:
    case OutputKind::kDecisions:
      return require_at_least(metrics, "agreement", kLeastAgreement);
    case OutputKind::kEmbedding:
      return require_at_least(metrics, "cosine", kLeastCosine);
    case OutputKind::kTokenScores:
      // Logits with a large common offset keep a high SQNR when they are ruined.
      require_at_least(metrics, "agreement", kLeastTokenAgreement);
      [[fallthrough]];
    case OutputKind::kScoresOrValues:
    case OutputKind::kValues:
      return require_at_least(metrics, "sqnr", kLeastSqnrOfValues);
    case OutputKind::kLogits:
    case OutputKind::kVoice:
    case OutputKind::kChosenBoxes:
      return;
  }
}

// The SQNR of all outputs together is that of the largest.
void gate_each_output(std::vector<MetricEntry>& metrics, const Model& model, const Trial& trial,
                      double least) {
  std::vector<std::string> outputs;
  for (size_t at = 0; at < trial.outputs.size() && outputs.size() < kMostOutputsGated; ++at) {
    const Tensor& output = trial.outputs[at];
    if (is_floating(output.dtype()) && is_finite(output))
      outputs.push_back(model.graph.outputs[at]);
  }
  if (outputs.size() < 2) return;
  for (const std::string& output : outputs) {
    metrics.push_back({.options = {.name = "sqnr", .output = output}, .at_least = least});
  }
}

// Whether some metric could take the gate. An error may be near zero in the original, and then
// grows many times over by a harmless change, so it serves only where nothing else can.
bool gate_by_labels(std::vector<MetricEntry>& metrics, Evidence evidence) {
  const auto entry = std::ranges::find_if(metrics, [&](const MetricEntry& each) {
    const MetricTraits traits = metric_traits(each.options);
    return traits.needs_labels && (!traits.may_be_near_zero || evidence == Evidence::kLabels);
  });
  if (entry == metrics.end()) return false;
  const MetricTraits traits = metric_traits(entry->options);
  entry->max_drop = traits.ruinous_difference;
  if (!entry->max_drop) entry->max_relative_drop = traits.ruinous_drop;
  (traits.higher_is_better ? entry->at_least : entry->at_most) = entry->chance;
  return true;
}

}  // namespace

std::optional<double> chance_score(const MetricOptions& metric, const Model& model,
                                   const Trial& trial, const Dataset& data) {
  const MetricTraits traits = metric_traits(metric);
  if (traits.chance == nullptr || data.sample_count() < kFewestToShowChance) return std::nullopt;
  const std::vector<std::string>& names = model.graph.outputs;
  const auto name = metric.output.empty() ? names.begin() : std::ranges::find(names, metric.output);
  MetricInput example{.samples = trial.rows,
                      .outputs = {{*name, trial.outputs.at(name - names.begin())}}};
  if (data.has_labels(metric.labels)) {
    const Tensor labels = data.read_labels(0).at(metric.labels);
    example.labels = slice(labels, 0, 0, std::min(trial.rows, labels.dim(0)));
  }
  const std::optional<int64_t> classes = ClassLayout::of(example).classes();
  return classes ? traits.chance(*classes) : std::nullopt;
}

bool is_at_chance(const MetricEntry& entry, double score) {
  return entry.chance && metric_traits(entry.options).drop(*entry.chance, score) > 0;
}

void add_default_gate(std::vector<MetricEntry>& metrics, const Model& model, const Trial& trial,
                      Evidence evidence) {
  const OutputKind kind = output_kind(model, trial);
  // The SQNR of logits counts their common offset and the unlikeliest tokens, and perplexity on
  // one text hides as much as it shows.
  // Once one of a voice's durations changes, its samples no longer line up with the original's.
  const bool is_voice = kind == OutputKind::kVoice;
  if ((kind == OutputKind::kLogits || is_voice) && evidence != Evidence::kLabels) {
    MetricEntry& distance = entry_named(metrics, is_voice ? "mel_distance" : "kl");
    distance.at_most = is_voice ? kMostMelDistance : kMostDivergence;
    distance.has_default_gate = true;
    return;
  }
  const bool is_comparable = kind != OutputKind::kChosenBoxes && evidence != Evidence::kLabels;
  if (is_comparable && std::ranges::any_of(trial.outputs, is_floating, &Tensor::dtype)) {
    require_at_least(metrics, "sqnr", kLeastSqnr);
  }
  const bool has_labels = gate_by_labels(metrics, evidence);
  const bool goes_by_likeness = !has_labels && evidence == Evidence::kOriginal;
  if (goes_by_likeness) gate_by_likeness(metrics, kind);
  if (is_comparable)
    gate_each_output(metrics, model, trial, goes_by_likeness ? kLeastSqnrOfPart : kLeastSqnr);
  // Where nothing else could show a NaN, an incomparable figure must serve.
  const bool gates_all = is_comparable || (!has_labels && kind != OutputKind::kChosenBoxes);
  for (MetricEntry& entry : metrics) {
    entry.has_default_gate = gates_all || metric_traits(entry.options).needs_labels;
  }
}

MetricEntry gate_on_scores() {
  return {.options = {.name = "sqnr", .output = ScoreProbe::kOutput},
          .at_least = kLeastSqnrOfPart,
          .has_default_gate = true};
}

}  // namespace wring
