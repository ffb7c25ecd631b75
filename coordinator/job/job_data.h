#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/recipe/recipe.h"
#include "coordinator/verdict/trial.h"
#include "core/data/training_data.h"

namespace wring {

struct Job;

// The splits that a job's steps read, opened and tried on its model.
struct JobData {
  std::shared_ptr<Dataset> calibration;  // null if no step reads it
  std::unique_ptr<TrainingData> train;   // null if no step trains
  std::shared_ptr<Dataset> tune;         // null then too, or if the recipe has none
  std::vector<MetricOptions> tune_metrics;
  std::shared_ptr<Dataset> scoring;  // null if no step compares candidates
  MetricOptions scoring_metric;
  std::optional<Trial> trial;  // on `calibration`, or else on the last split that was opened
};

// A collective, once the steps are planned. Fills in the job's `data`, and takes the passes out of
// a plan that must do without `calibration`. Throws InputError.
void open_splits_of_steps(Job& job);

// A split with the labels that metrics and steps read. Leaves the job's trial on it.
std::shared_ptr<const Dataset> samples_to_measure(Job& job, const std::string& name);

// Null if no step trains. Distillation needs no labels, so the calibration samples can serve it.
const Split* training_split(const Job& job);

}  // namespace wring
