#include "coordinator/job/job.h"

#include <algorithm>

#include "coordinator/job/classes.h"
#include "coordinator/job/model_writing.h"
#include "coordinator/job/result_files.h"
#include "coordinator/progress.h"
#include "coordinator/verdict/data_checks.h"
#include "coordinator/verdict/evaluation.h"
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

void warn_of_unused_preprocessing(const Split& split, const Dataset& data) {
  const Preprocess& given = split.options.preprocess;
  const bool is_given = given.resize.index() != 0 || given.crop || given.channels || given.layout ||
                        given.scale || !given.mean.empty() || !given.std.empty();
  if (!is_given || data.has_labels("image_geometry")) return;
  log_warning(fmt::format(
      "{}: `preprocess` applies only to images, and these arrays reach the model as they are; "
      "resize and normalize them before saving them",
      split.where));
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

void watch_named_files(Job& job, const Split& split) {
  for (const Settings& part : split.settings) job.inputs.watch(paths_in(part));
}

void try_samples(Job& job, const std::shared_ptr<const Dataset>& data) {
  job.inputs.watch_share(job.team,
                         [data](const FileVisitor& visit) { data->for_each_file(visit); });
  job.trial = run_trial(job.model, job.worker.device(), *data);
  require_usable_samples(job.model, job.worker.device(), *data, *job.trial);
}

// Opens a split and tries the model on it.
std::shared_ptr<Dataset> open_split(Job& job, const Split& split) {
  watch_named_files(job, split);
  std::shared_ptr<Dataset> data;
  in_context(split.where, [&] {
    data = open_dataset(split.options, input_specs(job.model));
    try_samples(job, data);
  });
  warn_of_unused_preprocessing(split, *data);
  return data;
}

void add_label_array(DatasetOptions& options, const std::string& name) {
  if (name != "labels" && std::ranges::count(options.label_arrays, name) == 0) {
    options.label_arrays.push_back(name);
  }
}

Split with_labels_of_metrics(Split split, const std::vector<MetricEntry>& metrics) {
  for (const MetricEntry& entry : metrics) add_label_array(split.options, entry.options.labels);
  return split;
}

Split with_labels_of_steps(Split split, const std::vector<StepPlan>& plans) {
  for (const StepPlan& plan : plans) {
    for (const std::string& name : plan.label_arrays) add_label_array(split.options, name);
  }
  return split;
}

void prepare_calibration(Job& job) {
  const auto found = job.recipe.splits.find("calibration");
  for (size_t i = 0; i < job.plans.size(); ++i) {
    StepPlan& plan = job.plans[i];
    const bool is_optional = !plan.summary_without_data.empty();
    if (plan.calibration_passes == 0 && !is_optional) continue;
    if (found != job.recipe.splits.end()) {
      if (!job.calibration) job.calibration = open_split(job, found->second);
    } else if (is_optional) {
      plan.summary = plan.summary_without_data;
      plan.calibration_passes = 0;
    } else {
      throw InputError(
          "{}: the step '{}' needs samples of real inputs; add `calibration: PATH` under `data`",
          job.recipe.file, job.recipe.steps[i].name);
    }
  }
}

void prepare_tuning(Job& job) {
  const auto found = job.recipe.splits.find("tune");
  if (found == job.recipe.splits.end()) return;
  const Split split =
      with_labels_of_steps(with_labels_of_metrics(found->second, job.recipe.metrics), job.plans);
  job.tune = open_split(job, split);
  job.tune_metrics = tuning_metrics(job.recipe.metrics, job.model, *job.trial, *job.tune);
  in_context(split.where,
             [&] { job.worker.check_metrics(job.model, *job.tune, job.tune_metrics); });
}

void prepare_scoring(Job& job) {
  const auto scorer = std::ranges::find_if(job.plans, &StepPlan::scores);
  if (scorer == job.plans.end()) return;
  const auto& splits = job.recipe.splits;
  const auto found = splits.find(splits.contains("tune") ? "tune" : "calibration");
  if (found == splits.end()) {
    throw InputError(
        "{}: the step '{}' needs samples to compare its candidates on, and never looks at `eval`; "
        "add `tune: PATH` under `data`",
        job.recipe.file, job.recipe.steps[scorer - job.plans.begin()].name);
  }
  const Split split = with_labels_of_metrics(found->second, job.recipe.metrics);
  job.scoring = open_split(job, split);
  job.scoring_metric =
      choose_scoring_metric(job.recipe.metrics, job.model, *job.trial, *job.scoring);
  if (std::ranges::any_of(job.plans, &StepPlan::has_budget)) {
    in_context(split.where,
               [&] { require_unit_of_budget(job.recipe.metrics, job.scoring_metric); });
  }
  in_context(split.where,
             [&] { job.worker.check_metrics(job.model, *job.scoring, {job.scoring_metric}); });
}

void prepare_training(Job& job) {
  const Split* source = job.training_split();
  if (source == nullptr) return;
  const Split split = with_labels_of_steps(*source, job.plans);
  watch_named_files(job, split);
  in_context(split.where, [&] {
    job.train =
        open_training_data({split.options, split.shuffle, split.augment}, input_specs(job.model));
    try_samples(job, job.train->in_file_order());
  });
  prepare_tuning(job);
}

}  // namespace

Job::Job(Team& job_team, Recipe job_recipe)
    : team(job_team),
      recipe(std::move(job_recipe)),
      threads(recipe.threads ? *recipe.threads : team.share_of_cores()),
      hardware(set_up_hardware(team, recipe.hardware)),
      worker(team, hardware.choice.device(), threads,
             team.is_coordinator() ? announce_pass : AnnouncePass()) {
  watch_models(*this);
  model = load_for_data(recipe);
  in_context(recipe.model.path.string(), [&] { require_supported(model); });
  plan_writable_steps(*this);
  number_classes(*this);
  prepare_training(*this);
  prepare_scoring(*this);
  prepare_calibration(*this);
  const std::optional<Trial> on_calibration = calibration ? trial : std::nullopt;
  assessment = plan_assessment(*this);
  if (on_calibration) trial = on_calibration;
  if (train) rehearse_steps(model, recipe.steps, step_context());
  team.barrier();
  hardware.choice.explain();
}

StepContext Job::step_context() {
  return {worker,       *recipe.target, calibration.get(), recipe.seed,    train.get(), tune.get(),
          tune_metrics, &model,         scoring.get(),     scoring_metric, statistics};
}

std::shared_ptr<const Dataset> Job::samples_to_measure(const std::string& name) {
  if (name == "calibration" && calibration && !train) return calibration;
  return open_split(
      *this,
      with_labels_of_steps(with_labels_of_metrics(recipe.splits.at(name), recipe.metrics), plans));
}

const Split* Job::training_split() const {
  const auto& splits = recipe.splits;
  const std::string name = splits.contains("train") ? "train" : "calibration";
  const Split* split = nullptr;
  for (size_t i = 0; i < plans.size(); ++i) {
    if (!plans[i].trains) continue;
    const NamedStep& step = recipe.steps[i];
    if (!splits.contains(name) || (name != "train" && plans[i].needs_labels)) {
      throw InputError(
          "{}: the step '{}' needs samples to train on; add `train: PATH` under `data`",
          recipe.file, step.name);
    }
    split = &splits.at(name);
  }
  return split;
}

const std::vector<Dependencies>& Job::dependencies() {
  if (dependencies_.empty()) dependencies_ = find_dependencies(*this);
  return dependencies_;
}

}  // namespace wring
