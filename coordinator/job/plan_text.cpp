#include "coordinator/job/plan_text.h"

#include "coordinator/format.h"
#include "coordinator/job/job.h"
#include "coordinator/verdict/evaluation.h"
#include "core/base/error.h"
#include "core/base/text.h"
#include "core/data/text/text_source.h"
#include "core/tensor/device.h"
#include "quant/target.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

std::string describe_batches(int64_t samples, int64_t batches, int64_t batch_size) {
  return fmt::format("{} in {} of up to {}", count_of(samples, "sample"),
                     count_of(batches, "batch", "batches"), batch_size);
}

std::string describe_split(const Job& job, const std::string& name) {
  if (job.data.train && &job.recipe.splits.at(name) == training_split(job)) {
    return describe_batches(job.data.train->sample_count(), job.data.train->batch_count(),
                            job.data.train->batch_size());
  }
  const Dataset* data = nullptr;
  if (name == "tune") data = job.data.tune ? job.data.tune.get() : job.data.scoring.get();
  if (name == "calibration") data = job.data.calibration.get();
  if (name == "calibration" && data == nullptr && !job.recipe.splits.contains("tune")) {
    data = job.data.scoring.get();
  }
  if (name == job.assessment.source) data = job.assessment.data.get();
  if (data == nullptr) return "not read by any step";
  const DatasetOptions& options = job.recipe.splits.at(name).options;
  const bool is_cut =
      data->sample_count() == options.limit && is_text(options, input_specs(job.model));
  return describe_batches(data->sample_count(), data->batch_count(), data->batch_size()) +
         (is_cut ? "; that is the text's `limit`" : "");
}

std::string describe_metrics(const Assessment& assessment) {
  std::vector<std::string> names;
  for (const MetricEntry& entry : assessment.metrics) {
    const std::string gate = !entry.has_gate()        ? ""
                             : entry.has_default_gate ? " with " + describe_gate(entry)
                                                      : " (" + describe_gate(entry) + ")";
    names.push_back(describe_metric(entry) + gate);
  }
  if (names.empty()) return "none, since the recipe has no data.eval";
  const std::string& source = assessment.source;
  if (source.empty() || source == "eval") return join(names);
  if (source == kOwnTextSource) return join(names) + "; on the model's own text";
  return join(names) +
         (source == kMadeUpSource ? "; on made-up inputs" : "; on some of data." + source);
}

std::string describe_step(size_t index, const NamedStep& step, const StepPlan& plan) {
  if (plan.trains && plan.layers.empty()) {
    return fmt::format("\nstep {}, {}: {}\n", index + 1, step.name, plan.summary);
  }
  Table left_alone;
  for (const LayerOutcome& layer : plan.layers) {
    if (!layer.compressed) left_alone.push_back({layer.name, layer.op, layer.detail});
  }
  return fmt::format("\nstep {}, {}: {}\n  {}; {} to compress, {} left alone\n{}", index + 1,
                     step.name, plan.summary,
                     count_of(plan.calibration_passes, "calibration pass", "calibration passes"),
                     count_of(std::ssize(plan.layers) - std::ssize(left_alone), "layer"),
                     left_alone.size(), format_table(left_alone, "    "));
}

}  // namespace

std::string describe_plan(const Job& job, const Table& needs) {
  const Recipe& recipe = job.recipe;
  Table facts{
      {"model", recipe.model.path.string()},
      {"target", recipe.target->name},
      {"device", fmt::format("{}, {} of {}", job.hardware.choice.device().name(),
                             count_of(job.team.size(), "rank"), count_of(job.threads, "thread"))}};
  if (recipe.compressed) {
    facts.insert(facts.begin() + 1, {"compressed", recipe.compressed->path.string()});
  }
  if (const std::optional<Gpu>& gpu = job.hardware.choice.gpu) {
    facts.push_back(
        {"gpu", fmt::format("{}, TF32 {}, statistics over {}", gpu->model,
                            recipe.hardware.tf32 ? "on" : "off", job.hardware.library)});
  }
  for (const auto& [name, split] : recipe.splits) {
    facts.push_back({"data." + name, describe_split(job, name)});
  }
  int passes = 0;
  std::string steps;
  for (size_t i = 0; i < job.plans.size(); ++i) {
    passes += job.plans[i].calibration_passes;
    steps += describe_step(i, recipe.steps[i], job.plans[i]);
  }
  facts.push_back({"passes", fmt::format("{} to calibrate, {} to evaluate", passes,
                                         job.assessment.data ? 1 : 0)});
  facts.push_back({"metrics", describe_metrics(job.assessment)});
  facts.push_back({"output", recipe.output.string()});
  facts.insert(facts.end(), needs.begin(), needs.end());
  if (recipe.compressed) steps = "\nno steps: the two models are only compared\n";
  return format_table(facts) +
         (steps.empty() ? "\nno steps: the model is only evaluated\n" : steps);
}

}  // namespace wring
