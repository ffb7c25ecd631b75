#include "coordinator/job/job_data.h"

#include <algorithm>

#include "coordinator/job/job.h"
#include "coordinator/verdict/data_checks.h"
#include "coordinator/verdict/evaluation.h"
#include "core/base/context.h"
#include "core/base/log.h"
#include "core/data/sound/sound_source.h"
#include "core/data/text/text_source.h"
#include "core/runtime/executor.h"
#include "worker/model_data.h"

namespace wring {
namespace {

void warn_of_unused_preprocessing(const Split& split, const Dataset& data) {
  const Preprocess& given = split.options.preprocess;
  const bool is_given = given.resize.index() != 0 || given.crop || given.channels || given.layout ||
                        given.scale || !given.mean.empty() || !given.std.empty();
  const bool is_sound = data.has_labels(kSoundSeconds);
  if (given.sound.any() && !is_sound) {
    log_warning(fmt::format(
        "{}: `sample_rate`, `normalize`, `config` and `vocabulary` apply only to sound files, and "
        "these samples reach the model as they are",
        split.where));
  }
  if (!is_given || data.has_labels("image_geometry")) return;
  if (is_sound) {
    throw InputError(
        "{}: `preprocess` has keys for images; sound takes `sample_rate`, `normalize`, `config` "
        "and "
        "`vocabulary`",
        split.where);
  }
  log_warning(fmt::format(
      "{}: `preprocess` applies only to images, and these arrays reach the model as they are; "
      "resize and normalize them before saving them",
      split.where));
}

void watch_named_files(Job& job, const Split& split) {
  for (const Settings& part : split.settings) job.inputs.watch(paths_in(part));
}

void try_samples(Job& job, const std::shared_ptr<const Dataset>& data) {
  job.inputs.watch_share(job.team,
                         [data](const FileVisitor& visit) { data->for_each_file(visit); });
  job.data.trial = run_trial(job.model, job.worker.device(), *data);
  require_usable_samples(job.model, job.worker.device(), *data, *job.data.trial);
}

// Opens a split and tries the model on it.
std::shared_ptr<Dataset> open_split(Job& job, const Split& split,
                                    DecoderCalls calls = DecoderCalls::kAll) {
  watch_named_files(job, split);
  std::shared_ptr<Dataset> data;
  in_context(split.where, [&] {
    data = open_dataset_for(job.model, split.options, calls);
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

// A corpus may be of any size, and more of it than this changes a result little.
void limit_calibration_text(Job& job) {
  constexpr int64_t kUsualSequences = 128;
  const auto found = job.recipe.splits.find("calibration");
  if (found == job.recipe.splits.end()) return;
  DatasetOptions& options = found->second.options;
  in_context(found->second.where, [&] {
    if (!options.limit && is_text(options, input_specs(job.model))) options.limit = kUsualSequences;
  });
}

void prepare_calibration(Job& job) {
  const auto found = job.recipe.splits.find("calibration");
  for (size_t i = 0; i < job.plans.size(); ++i) {
    StepPlan& plan = job.plans[i];
    const bool is_optional = !plan.summary_without_data.empty();
    if (plan.calibration_passes == 0 && !is_optional) continue;
    if (found != job.recipe.splits.end()) {
      if (!job.data.calibration) job.data.calibration = open_split(job, found->second);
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
  job.data.tune = open_split(job, split, DecoderCalls::kFirst);
  job.data.tune_metrics =
      tuning_metrics(job.recipe.metrics, job.model, *job.data.trial, *job.data.tune);
  in_context(split.where,
             [&] { job.worker.check_metrics(job.model, *job.data.tune, job.data.tune_metrics); });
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
  job.data.scoring = open_split(job, split);
  job.data.scoring_metric =
      choose_scoring_metric(job.recipe.metrics, job.model, *job.data.trial, *job.data.scoring);
  if (std::ranges::any_of(job.plans, &StepPlan::has_budget)) {
    in_context(split.where,
               [&] { require_unit_of_budget(job.recipe.metrics, job.data.scoring_metric); });
  }
  in_context(split.where, [&] {
    job.worker.check_metrics(job.model, *job.data.scoring, {job.data.scoring_metric});
  });
}

void prepare_training(Job& job) {
  const Split* source = training_split(job);
  if (source == nullptr) {
    if (std::ranges::any_of(job.plans, &StepPlan::trains)) prepare_tuning(job);
    return;
  }
  const Split split = with_labels_of_steps(*source, job.plans);
  watch_named_files(job, split);
  in_context(split.where, [&] {
    job.data.train =
        open_training_data_for(job.model, {split.options, split.shuffle, split.augment});
    try_samples(job, job.data.train->in_file_order());
  });
  prepare_tuning(job);
}

}  // namespace

void open_splits_of_steps(Job& job) {
  limit_calibration_text(job);
  prepare_training(job);
  prepare_scoring(job);
  prepare_calibration(job);
}

std::shared_ptr<const Dataset> samples_to_measure(Job& job, const std::string& name) {
  if (name == "calibration" && job.data.calibration && !job.data.train) return job.data.calibration;
  const Split split = with_labels_of_metrics(job.recipe.splits.at(name), job.recipe.metrics);
  return open_split(job, with_labels_of_steps(split, job.plans));
}

const Split* training_split(const Job& job) {
  const Recipe& recipe = job.recipe;
  const auto& splits = recipe.splits;
  const std::string name = splits.contains("train") ? "train" : "calibration";
  const Split* split = nullptr;
  for (size_t i = 0; i < job.plans.size(); ++i) {
    if (!job.plans[i].trains || (job.plans[i].writes_own_text && !splits.contains(name))) continue;
    const NamedStep& step = recipe.steps[i];
    if (!splits.contains(name) || (name != "train" && job.plans[i].needs_labels)) {
      throw InputError(
          "{}: the step '{}' needs samples to train on; add `train: PATH` under `data`",
          recipe.file, step.name);
    }
    split = &splits.at(name);
  }
  return split;
}

}  // namespace wring
