#include "coordinator/job/job.h"

#include "coordinator/job/classes.h"
#include "coordinator/job/model_writing.h"
#include "coordinator/job/result_files.h"
#include "coordinator/progress.h"
#include "core/base/context.h"
#include "core/base/log.h"
#include "core/runtime/executor.h"
#include "core/tensor/device.h"
#include "quant/target.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

void watch_models(Job& job) {
  const ModelFile& model = job.recipe.model;
  job.inputs.watch(model_files(model));
  for (const NamedStep& step : job.recipe.steps) {
    for (const auto& path : paths_in(*step.settings)) job.inputs.watch(files_behind(path));
  }
}

void plan_writable_steps(Job& job) {
  const Recipe& recipe = job.recipe;
  Model planned = job.model;
  job.plans = plan_steps(planned, recipe.steps, *recipe.target);
  if (!job.team.is_coordinator()) return;
  check_result_files(recipe, plan_result_files(recipe, job.plans, planned),
                     job.inputs.named_files());
  if (job.plans.empty()) return;
  in_context(recipe.model.path.string(), [&] { require_writable(std::move(planned), recipe); });
}

bool can_open(const Split& split, const Model& model) {
  try {
    open_dataset(split.options, input_specs(model));
    return true;
  } catch (const InputError&) {  // it is reported if something reads the split
    return false;
  }
}

// Paddle's declared input sizes give way to the data's.
Model load_for_data(const Recipe& recipe) {
  Model declared = load_model(recipe.model);
  if (!recipe.model.format->may_free_input_sizes) return declared;
  for (const auto& [name, split] : recipe.splits) {
    if (can_open(split, declared)) continue;
    Model freed = load_model(recipe.model, InputSizes::kFree);
    if (!can_open(split, freed)) continue;
    log_info(fmt::format(
        "{}: these are not the sizes that the model declares, so its inputs' sizes become dynamic",
        split.where));
    return freed;
  }
  return declared;
}

}  // namespace

Job::Job(Team& job_team, Recipe job_recipe, std::string job_build)
    : team(job_team),
      recipe(std::move(job_recipe)),
      build(std::move(job_build)),
      threads(recipe.threads ? *recipe.threads : team.share_of_cores()),
      hardware(set_up_hardware(team, recipe.hardware)),
      worker(team, hardware.choice.device(), threads,
             team.is_coordinator() ? announce_pass : AnnouncePass()) {
  watch_models(*this);
  model = load_for_data(recipe);
  in_context(recipe.model.path.string(), [&] { require_supported(model); });
  plan_writable_steps(*this);
  number_classes(*this);
  open_splits_of_steps(*this);
  const std::optional<Trial> on_calibration = data.calibration ? data.trial : std::nullopt;
  assessment = plan_assessment(*this);
  if (on_calibration) data.trial = on_calibration;
  if (data.train) rehearse_steps(model, recipe.steps, step_context());
  team.barrier();
  hardware.choice.explain();
}

StepContext Job::step_context(SharedStatistics* statistics) {
  return {worker,
          *recipe.target,
          data.calibration.get(),
          recipe.seed,
          data.train.get(),
          data.tune.get(),
          data.tune_metrics,
          &model,
          data.scoring.get(),
          data.scoring_metric,
          statistics};
}

const std::vector<Dependencies>& Job::dependencies() {
  if (dependencies_.empty()) dependencies_ = find_dependencies(*this);
  return dependencies_;
}

}  // namespace wring
