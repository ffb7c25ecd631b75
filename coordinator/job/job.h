#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/job/assessment.h"
#include "coordinator/job/carried.h"
#include "coordinator/job/dependencies.h"
#include "coordinator/job/inputs.h"
#include "coordinator/job/job_data.h"
#include "coordinator/job/needs.h"
#include "coordinator/recipe/recipe.h"
#include "worker/worker.h"

namespace wring {

// A recipe with its model and data, checked and ready for the long work.
struct Job {
  // A collective. Makes every check that can be made in seconds, throws InputError, and writes
  // nothing. `job_team` must outlive the job.
  Job(Team& job_team, Recipe job_recipe, std::string job_build = {});
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // It refers to the job, whose `model` is the original.
  StepContext step_context(SharedStatistics* statistics = nullptr);
  // A collective, as find_dependencies(), which it calls only once.
  const std::vector<Dependencies>& dependencies();

  // Leaves a model of this job, at any stage, with the outputs that wring can compute.
  void set_carried_aside(Model& any) const {
    if (carried) carried->set_aside(any);
  }

  Team& team;
  Recipe recipe;
  const std::string build;  // of wring; if not empty, the checkpoints of another do not serve

  const int threads;
  const Hardware hardware;
  Worker worker;

  InputWatch inputs;
  Model model;  // with `carried` set aside
  std::optional<CarriedNodes> carried;
  std::vector<StepPlan> plans;  // one for each step
  JobData data;
  Assessment assessment;
  std::optional<Needs> needs;

 private:
  std::vector<Dependencies> dependencies_;
};

}  // namespace wring
