#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/dependencies.h"
#include "coordinator/recipe.h"
#include "coordinator/trial.h"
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
  // As find_dependencies(), which it calls only once.
  const std::vector<Dependencies>& dependencies();

  Team& team;
  Recipe recipe;
  int threads;
  Hardware hardware;
  Worker worker;

  Model model;
  std::vector<StepPlan> plans;           // one for each step
  std::unique_ptr<Dataset> calibration;  // null if no step reads it
  std::unique_ptr<TrainingData> train;   // null if no step trains
  std::unique_ptr<Dataset> tune;         // null then too, or if the recipe has none
  std::vector<MetricOptions> tune_metrics;
  std::unique_ptr<Dataset> scoring;  // null if no step compares candidates
  MetricOptions scoring_metric;
  std::unique_ptr<Dataset> eval;     // null if the recipe has none
  std::vector<MetricEntry> metrics;  // with the defaults; empty if there is no evaluation
  std::optional<Trial> trial;        // on `calibration`, or else on `tune` or `eval`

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
