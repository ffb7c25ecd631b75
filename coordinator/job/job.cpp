#include "coordinator/job/job.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "coordinator/job/classes.h"
#include "coordinator/job/finite_weights.h"
#include "coordinator/job/job_precision.h"
#include "coordinator/job/model_writing.h"
#include "coordinator/job/result_files.h"
#include "coordinator/progress.h"
#include "core/base/context.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/graph/weight_bytes.h"
#include "core/runtime/executor.h"
#include "core/runtime/fused.h"
#include "core/tensor/device.h"
#include "quant/target.h"
#include "worker/comm/team.h"
#include "worker/pass/language_model.h"

namespace wring {
namespace {

void watch_models(Job& job) {
  const ModelFile& model = job.recipe.model;
  job.inputs.watch(model_files(model));
  if (model.format->companions != nullptr) job.inputs.watch(model.format->companions(model));
  if (job.recipe.compressed) job.inputs.watch(model_files(*job.recipe.compressed));
  for (const NamedStep& step : job.recipe.steps) {
    for (const auto& path : paths_in(*step.settings)) job.inputs.watch(files_behind(path));
  }
}

// Returns the model as they will leave it.
Model plan_writable_steps(Job& job) {
  const Recipe& recipe = job.recipe;
  Model planned = job.model;
  job.plans = plan_steps(planned, recipe.steps, *recipe.target);
  if (!job.team.is_coordinator()) return planned;
  check_result_files(recipe, plan_result_files(recipe, job.plans, planned),
                     job.inputs.named_files());
  if (job.plans.empty()) return planned;
  const PackingRules& rules = recipe.target->packing;
  warn_of_lost_forms(job.model, recipe.model, rules.types, rules.rounds_activations);
  in_context(recipe.model.path.string(), [&] { require_writable(planned, recipe); });
  return planned;
}

// What the recipe asks of the nodes that cannot run; empty if nothing.
std::string find_need_for(const Job& job, const CarriedNodes& carried) {
  for (size_t step = 0; step < job.plans.size(); ++step) {
    std::vector<std::string> layers;
    for (const LayerOutcome& layer : job.plans[step].layers) {
      if (layer.compressed && carried.contains(layer.name)) layers.push_back(layer.name);
    }
    if (layers.empty()) continue;
    return fmt::format("the step '{}' would compress {}; exclude {}", job.recipe.steps[step].name,
                       join(layers, 3), layers.size() == 1 ? "that layer" : "those layers");
  }
  const std::string& first = job.model.graph.outputs.front();
  if (!carried.keeps_first_output() &&
      std::ranges::any_of(job.plans, &StepPlan::learns_from_labels)) {
    return fmt::format("training on labels needs the output '{}'; leave that step out", first);
  }
  for (const MetricEntry& entry : job.recipe.metrics) {
    const std::string& named = entry.options.output;
    if (named.empty() ? !carried.keeps_first_output() && metric_traits(entry.options).needs_labels
                      : std::ranges::count(carried.lost_outputs(), named) > 0) {
      return fmt::format("{} needs the output '{}'; leave that metric out", entry.options.name,
                         named.empty() ? first : named);
    }
  }
  return "";
}

void carry_through(Job& job, const CarriedNodes& carried) {
  const std::string problems = fmt::format("{}", fmt::join(unsupported_nodes(job.model), "\n  "));
  if (const std::string need = find_need_for(job, carried); !need.empty()) {
    throw InputError(
        "{}: wring cannot run this model to its end, and {}, or export the model without the "
        "following:\n  {}",
        job.recipe.model.path.string(), need, problems);
  }
  const std::string instead =
      carried.stand_ins().empty()
          ? ""
          : fmt::format("; the figures cover {} instead", join(carried.stand_ins(), 8));
  log_warning(fmt::format(
      "{} cannot be measured{}. These nodes, which wring cannot run, and those after them go into "
      "the result unchanged:\n  {}",
      join(carried.lost_outputs(), 8), instead, problems));
  carried.set_aside(job.model);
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
  if (!recipe.steps.empty()) {
    expose_fused_layers(model);
    carried = CarriedNodes::find(model);
  }
  if (is_language_model(model)) share_finite_checks(team, model);
  if (!carried) in_context(recipe.model.path.string(), [&] { require_supported(model); });
  const int64_t result_bytes = weight_bytes(plan_writable_steps(*this));
  if (carried) carry_through(*this, *carried);
  number_classes(*this);
  open_splits_of_steps(*this);
  worker.set_precision(choose_precision(*this));
  const std::optional<Trial> on_calibration = data.calibration ? data.trial : std::nullopt;
  assessment = plan_assessment(*this);
  if (on_calibration) data.trial = on_calibration;
  if (data.train || std::ranges::any_of(plans, &StepPlan::rehearses)) {
    rehearse_steps(model, recipe.steps, step_context());
  }
  needs = foresee_needs(*this, result_bytes);
  if (needs) require_room(*this, *needs);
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
          statistics,
          data.trial && data.trial->shows_separate_rows(),
          &recipe.model,
          recipe.output_files.path,
          recipe.splits.contains("eval")};
}

const std::vector<Dependencies>& Job::dependencies() {
  if (dependencies_.empty()) dependencies_ = find_dependencies(*this);
  return dependencies_;
}

}  // namespace wring
