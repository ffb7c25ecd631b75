#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/recipe/recipe.h"
#include "coordinator/verdict/trial.h"
#include "worker/worker.h"

namespace wring {

// In the place of a key under `data`, for inputs that wring made up.
inline constexpr const char* kMadeUpSource = "made-up";
inline constexpr const char* kOwnTextSource = "own-text";

// The metrics that the recipe names, then those that it gets unasked. `trial` is on `data`,
// which is null if its labels are not to be used.
std::vector<MetricEntry> add_default_metrics(std::vector<MetricEntry> named, const Model& model,
                                             const Trial& trial, const Dataset* data);
// Says so, if the recipe names no metric and the defaults read no labels of `eval`.
void explain_lack_of_labels(const std::vector<MetricEntry>& metrics, const Dataset& eval);

// What may choose among the states of training: the `named` metrics that `tune` has the labels for,
// or with none named, top1 for a classifier. `trial` is on `tune`.
std::vector<MetricOptions> tuning_metrics(const std::vector<MetricEntry>& named, const Model& model,
                                          const Trial& trial, const Dataset& tune);

// The first of those, or else the nearest that needs no labels.
MetricOptions choose_scoring_metric(const std::vector<MetricEntry>& named, const Model& model,
                                    const Trial& trial, const Dataset& data);

// Throws InputError unless a drop in `chosen` is in the unit that the user has in mind.
void require_unit_of_budget(const std::vector<MetricEntry>& named, const MetricOptions& chosen);

std::vector<MetricOptions> options_of(const std::vector<MetricEntry>& entries);

struct MetricResult {
  MetricEntry entry;
  Scores scores;
  double drop;                 // positive is worse; not finite for sqnr
  std::optional<bool> passed;  // absent if there is no gate
  // The paired 95% confidence interval of the drop, if it is known.
  std::optional<std::array<double, 2>> interval;
  bool gate_is_in_interval = false;    // so other samples might well give the other verdict
  std::optional<double> allowed_drop;  // by the strictest of its gates
  // It is beyond a default gate, but on too few samples to show that anything was lost.
  bool is_excused = false;
};

MetricResult judge(const MetricEntry& entry, const Scores& scores);

// "top1", or "top1 of logits" if the entry names an output.
std::string describe_metric(const MetricEntry& entry);
// "max_drop 0.01", or "the default gate (at_least 12)"; empty if there is no gate.
std::string describe_gate(const MetricEntry& entry);

}  // namespace wring
