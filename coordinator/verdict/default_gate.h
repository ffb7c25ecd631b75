#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/recipe/recipe.h"
#include "coordinator/verdict/output_kind.h"

// The gate of a recipe that has none. It tells a ruined model from an ordinary loss, and no more.
namespace wring {

// What a result can be compared with.
enum class Evidence : uint8_t {
  kOriginal,  // and labels, if there are any
  kLabels,    // alone, since a step has learnt what the original did not know
  kMadeUpInputs,
};

// The score up to which a metric is no better than guessing on `data`. Absent if it has none, or
// there are too few samples to tell. `trial` is on `data`.
std::optional<double> chance_score(const MetricOptions& metric, const Model& model,
                                   const Trial& trial, const Dataset& data);
bool is_at_chance(const MetricEntry& entry, double score);

// Puts gates on `metrics`, whose `chance` is set, and adds any that the gates need.
void add_default_gate(std::vector<MetricEntry>& metrics, const Model& model, const Trial& trial,
                      Evidence evidence);

// For the output of a ScoreProbe.
MetricEntry gate_on_scores();

}  // namespace wring
