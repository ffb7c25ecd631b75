#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/job/assessment.h"
#include "coordinator/job/dependencies.h"
#include "coordinator/job/inputs.h"
#include "coordinator/recipe/recipe.h"
#include "coordinator/verdict/trial.h"
#include "core/data/training_data.h"
#include "worker/worker.h"

namespace wring {

class SharedBaseline;

// A recipe with its model and data, checked and ready for the long work.
struct Job {
  // A collective. Makes every check that can be made in seconds, throws InputError, and writes
  // nothing. `job_team` must outlive the job.
  Job(Team& job_team, Recipe job_recipe);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // It refers to the job, whose `model` is the original.
  StepContext step_context();
  // Null if no step trains. Distillation needs no labels, so the calibration samples can serve it.
  const Split* training_split() const;
  // A split with the labels that metrics and steps read. Leaves `trial` on it.
  std::shared_ptr<const Dataset> samples_to_measure(const std::string& name);
  // A collective, as find_dependencies(), which it calls only once.
  const std::vector<Dependencies>& dependencies();

  Team& team;
  Recipe recipe;
  int threads;
  Hardware hardware;
  Worker worker;

  InputWatch inputs;
  Model model;
  std::vector<StepPlan> plans;           // one for each step
  std::shared_ptr<Dataset> calibration;  // null if no step reads it
  std::unique_ptr<TrainingData> train;   // null if no step trains
  std::shared_ptr<Dataset> tune;         // null then too, or if the recipe has none
  std::vector<MetricOptions> tune_metrics;
  std::shared_ptr<Dataset> scoring;  // null if no step compares candidates
  MetricOptions scoring_metric;
  Assessment assessment;
  std::optional<Trial> trial;  // on `calibration`, or else on the last split that was opened

  // What other jobs on the same model and data compute too; null for a job by itself.
  SharedStatistics* statistics = nullptr;
  SharedBaseline* baseline = nullptr;

  bool is_fresh = false;    // it discards the output folder's checkpoints
  std::string build;        // if not empty, the checkpoints of another do not serve
  bool keeps_steps = true;  // their checkpoints outlast the run

 private:
  std::vector<Dependencies> dependencies_;
};

}  // namespace wring
