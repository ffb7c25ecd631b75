#include "coordinator/job/assessment.h"

#include <algorithm>

#include "compression/effect/stray_samples.h"
#include "compression/language/own_text.h"
#include "coordinator/job/classes.h"
#include "coordinator/job/deployment.h"
#include "coordinator/job/job.h"
#include "coordinator/job/model_writing.h"
#include "coordinator/report/report.h"
#include "coordinator/verdict/diagnosis.h"
#include "coordinator/verdict/shared_baseline.h"
#include "coordinator/verdict/spot_samples.h"
#include "core/base/context.h"
#include "core/base/log.h"
#include "core/data/pieces.h"
#include "core/data/subset.h"
#include "core/files/language/architecture.h"
#include "core/runtime/executor.h"
#include "core/tensor/finite.h"
#include "core/tensor/idle_memory.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "worker/comm/communicator.h"
#include "worker/comm/team.h"
#include "worker/pass/padding.h"

namespace wring {
namespace {

// Without `eval`, a first look takes what costs next to nothing. Only a result that is not plainly
// good gets a closer one.
constexpr int64_t kFewestAtFirstLook = 2;
constexpr int64_t kMultiplyAddsAtFirstLook = 1'000'000'000;
constexpr int64_t kSamplesForEachAtFirstLook = 128;
constexpr int64_t kSamplesAtCloserLook = 64;
constexpr int64_t kMostSpotSamples = 256;
constexpr double kPlainlyGoodSqnr = 20;

// On which the original is tried before the long work.
constexpr int64_t kSamplesToRuleOutChance = 8;

// Those to report when there is no `eval`. The first may be there only for a step to score by.
std::vector<MetricEntry> named_commands(const Job& job) {
  std::vector<MetricEntry> metrics = job.recipe.metrics;
  if (std::ranges::any_of(job.plans, &StepPlan::scores) && !metrics.empty() &&
      metrics.front().needs_data() && !metrics.front().has_gate()) {
    metrics.erase(metrics.begin());
  }
  if (const auto entry = std::ranges::find_if(metrics, &MetricEntry::needs_data);
      entry != metrics.end()) {
    throw InputError("{}: {} cannot be computed without data; add `eval: PATH` under `data`",
                     entry->where, entry->options.name);
  }
  return metrics;
}

std::vector<MetricOptions> metrics_of_training(const Job& job) {
  std::vector<MetricOptions> metrics;
  for (const StepPlan& plan : job.plans) {
    if (plan.learns_from_labels()) metrics = plan.label_metrics;
  }
  return metrics;
}

// With one seed, each takes a run of the same draw.
bool share_samples(const DatasetOptions& one, const DatasetOptions& other) {
  const auto ends_before = [](const DatasetOptions& first, const DatasetOptions& second) {
    return first.limit && *first.limit <= second.skip - first.skip;
  };
  std::error_code ignored;
  return std::filesystem::equivalent(one.path, other.path, ignored) &&
         one.text.field == other.text.field && !ends_before(one, other) && !ends_before(other, one);
}

std::string find_split_within_eval(const Job& job) {
  const auto& splits = job.recipe.splits;
  const JobData& data = job.data;
  const char* scored = splits.contains("tune") ? "tune" : "calibration";
  for (const auto& [name, split] : splits) {
    const bool is_read = (name == "calibration" && data.calibration) ||
                         (name == "tune" && data.tune) || (name == scored && data.scoring) ||
                         &split == training_split(job);
    if (is_read && share_samples(split.options, splits.at("eval").options)) return name;
  }
  return "";
}

// Sets the source and the data, and leaves the job's trial on them.
void choose_samples(Job& job, Assessment& plan) {
  const auto& splits = job.recipe.splits;
  std::vector<std::string> order{"eval", "calibration", "tune", "train"};
  if (!metrics_of_training(job).empty()) order = {"eval", "tune", "train", "calibration"};
  const auto name =
      std::ranges::find_if(order, [&](const auto& key) { return splits.contains(key); });
  if (name != order.end()) {
    plan.source = *name;
    plan.data = samples_to_measure(job, *name);
    return;
  }
  plan.data = made_up_samples(job.model);
  try {
    if (plan.data) job.data.trial = run_trial(job.model, job.worker.device(), *plan.data);
  } catch (const InputError& error) {
    log_debug(fmt::format("the model does not run on made-up inputs: {}", error.what()));
  }
  const auto has_numbers = [](const Tensor& x) { return is_finite(cast(x, DType::kFloat32)); };
  if (!job.data.trial || !std::ranges::all_of(job.data.trial->outputs, has_numbers)) {
    plan.data = nullptr;
    job.data.trial.reset();
  }
  if (!plan.data) return;
  plan.source = kOwnTextSource;
  if (job.recipe.model.format->read_language_model != nullptr) return;
  plan.source = kMadeUpSource;
  if (plan.evidence == Evidence::kOriginal) plan.evidence = Evidence::kMadeUpInputs;
}

bool can_compute(Job& job, const Dataset& data, const MetricOptions& metric) {
  try {
    job.worker.check_metrics(job.model, data, {metric});
    return true;
  } catch (const InputError&) {
    return false;
  }
}

bool lines_up(OutputKind kind) {
  return kind != OutputKind::kVoice && kind != OutputKind::kChosenBoxes;
}

bool reads_labels(const MetricEntry& entry) { return metric_traits(entry.options).needs_labels; }

// A step that learns from labels is judged by them, in whatever form it read them.
void add_metric_of_training(Job& job, Assessment& plan) {
  if (std::ranges::any_of(plan.metrics, reads_labels)) return;
  for (const MetricOptions& metric : metrics_of_training(job)) {
    if (!can_compute(job, *plan.data, metric)) continue;
    const auto first_default = std::ranges::find(plan.metrics, "", &MetricEntry::where);
    plan.metrics.insert(first_default, {.options = metric});
    return;
  }
}

// A language model that reads only earlier tokens predicts the next one of its own input.
void add_perplexity(Job& job, Assessment& plan) {
  const bool is_there = std::ranges::any_of(
      plan.metrics, [](const MetricEntry& each) { return each.options.name == "perplexity"; });
  if (is_there || plan.source == kMadeUpSource) return;
  if (!language::architecture_of(job.model) &&
      !is_causal(job.model, job.worker.device(), *job.data.trial)) {
    return;
  }
  const auto place = std::ranges::find_if(plan.metrics, [](const MetricEntry& each) {
    return each.where.empty() && !each.options.name.starts_with("kl");
  });
  plan.metrics.insert(place, {.options = {.name = "perplexity", .labels = token_input(job.model)}});
}

// Throws InputError unless the recipe's `compressed` can stand in for its `model`.
void try_given_model(Job& job, const Assessment& plan) {
  const ModelFile& file = *job.recipe.compressed;
  const Model given = load_result(file, job.model);
  in_context(file.path.string(), [&] {
    require_supported(given);
    if (plan.data) require_same_outputs(given, job.model, job.worker.device(), *job.data.trial);
  });
}

[[noreturn]] void refuse_baseline(const Split& split, const MetricEntry& entry, double score) {
  throw InputError(
      "{}: the original model scores {:.4g} in {}, which is no better than guessing; check that "
      "the samples are prepared as the model expects (scale, mean and std, order of channels, "
      "tokenizer) and that the labels are numbered as its classes. If the labels are not this "
      "model's, write `evaluate: cosine`; if it really is this weak, `default_gate: false`",
      split.where, score, describe_metric(entry));
}

double score_original(Job& job, const Dataset& data, const MetricEntry& entry) {
  const Candidate original{&job.model};
  return job.worker.evaluate(original, original, &data, {entry.options}).front().baseline;
}

// Usually a few samples settle it. If they pass by luck, the evaluation finds it out.
void rule_out_chance(Job& job, const Split& split, const Dataset& data, const MetricEntry& entry) {
  const int64_t few = job.data.trial->whole_sample.empty() ? kSamplesToRuleOutChance : 1;
  const double at_first = score_original(job, *spread_subset(data, few), entry);
  const bool is_share = metric_traits(entry.options).higher_is_better;
  // A share is plainly above chance only if it still is when its distance from a half is doubled.
  if (!is_at_chance(entry, is_share ? std::min(at_first, 2 * at_first - 0.5) : at_first)) return;
  const double score = score_original(job, data, entry);
  if (is_at_chance(entry, score)) refuse_baseline(split, entry, score);
}

void rule_out_chance(Job& job, const Assessment& plan) {
  const auto& splits = job.recipe.splits;
  const auto entry = std::ranges::find_if(
      plan.metrics, [](const MetricEntry& each) { return each.chance.has_value(); });
  if (entry != plan.metrics.end()) rule_out_chance(job, splits.at(plan.source), *plan.data, *entry);
  if (!job.data.scoring) return;
  const MetricEntry scoring{.options = job.data.scoring_metric,
                            .chance = chance_score(job.data.scoring_metric, job.model,
                                                   *job.data.trial, *job.data.scoring)};
  if (!scoring.chance) return;
  rule_out_chance(job, splits.at(splits.contains("tune") ? "tune" : "calibration"),
                  *job.data.scoring, scoring);
}

// A step's budget knows nothing of what other steps lose.
bool has_gate_of_users(const Job& job) {
  return std::ranges::any_of(job.recipe.metrics, &MetricEntry::has_gate) ||
         (job.plans.size() == 1 && job.plans.front().has_budget);
}

void add_gates(Job& job, Assessment& plan) {
  for (MetricEntry& entry : plan.metrics) {
    if (plan.sample_tokens > 0 && entry.where.empty()) continue;  // kl judges, and needs no labels
    entry.chance = chance_score(entry.options, job.model, *job.data.trial, *plan.data);
  }
  if (plan.evidence == Evidence::kOriginal && !job.plans.empty()) rule_out_chance(job, plan);
  if (!job.recipe.has_result() || has_gate_of_users(job)) return;
  add_default_gate(plan.metrics, job.model, *job.data.trial, plan.evidence);
  const bool has_labels = std::ranges::any_of(plan.metrics, reads_labels);
  if (plan.evidence == Evidence::kOriginal && !has_labels) {
    plan.probe = ScoreProbe::find(job.model, *job.data.trial);
  }
}

// The two models, and whoever runs them.
struct Comparison {
  Worker& worker;
  Candidate baseline;
  Candidate compressed;
  SharedBaseline* shared = nullptr;

  std::vector<Scores> scores(const Dataset* data, const std::vector<MetricEntry>& metrics) const {
    return shared != nullptr
               ? shared->compare(worker, baseline, compressed, data, options_of(metrics))
               : worker.evaluate(baseline, compressed, data, options_of(metrics), Margins::kFind);
  }

  std::vector<MetricResult> results(const Dataset* data,
                                    const std::vector<MetricEntry>& metrics) const {
    std::vector<MetricResult> results(metrics.size());
    std::ranges::transform(metrics, scores(data, metrics), results.begin(), judge);
    return results;
  }
};

std::vector<MetricResult> measure(const Comparison& models, const Assessment& plan,
                                  const Dataset* data, const std::vector<MetricEntry>& metrics) {
  std::vector<MetricResult> results = models.results(data, metrics);
  if (!plan.probe || data == nullptr) return results;
  const Model before = plan.probe->attach(*models.baseline.model);
  const Model after = plan.probe->attach(*models.compressed.model);
  results.push_back(
      Comparison{models.worker, {&before}, {&after}}.results(data, {gate_on_scores()}).front());
  return results;
}

bool is_plainly_good(const MetricResult& result) {
  return result.passed != false && !result.is_excused &&
         (result.entry.options.name != "sqnr" || result.scores.compressed >= kPlainlyGoodSqnr);
}

void spot_check(const Comparison& models, const Assessment& plan, Report& report) {
  std::vector<MetricEntry> commands;
  std::vector<MetricEntry> metrics;
  for (const MetricEntry& entry : plan.metrics) {
    (entry.needs_data() ? metrics : commands).push_back(entry);
  }
  report.metrics = models.results(nullptr, commands);
  if (metrics.empty()) return;

  const Dataset& all = *plan.data;
  const auto look_at = [&](const Dataset& data, int64_t count) {
    const std::unique_ptr<Dataset> samples =
        plan.evidence == Evidence::kLabels ? spread_subset(data, kMostSpotSamples)
                                           : spot_samples(*models.baseline.model, data, count);
    report.eval_samples = samples->sample_count();
    return measure({models.worker, models.baseline, models.compressed}, plan, samples.get(),
                   metrics);
  };
  const int64_t at_first =
      plan.sample_tokens > 0
          ? kTokensAtOneLook / plan.sample_tokens
          : std::max(kMultiplyAddsAtFirstLook / std::max<int64_t>(plan.sample_cost, 1),
                     all.sample_count() / kSamplesForEachAtFirstLook);
  std::vector<MetricResult> results =
      look_at(all, std::clamp(at_first, kFewestAtFirstLook, kMostSpotSamples));
  if (plan.sample_tokens == 0 && !std::ranges::all_of(results, is_plainly_good)) {
    // One stray sample's huge outputs would decide a pooled figure, for better or worse.
    const std::set<int64_t> strays = plan.evidence == Evidence::kLabels
                                         ? std::set<int64_t>()
                                         : find_odd_samples(all, models.worker).strays;
    if (!strays.empty()) {
      results = look_at(*without_samples(all, strays), kSamplesAtCloserLook);
    } else if (report.eval_samples < std::min(kSamplesAtCloserLook, all.sample_count())) {
      results = look_at(all, kSamplesAtCloserLook);
    }
  }
  std::ranges::move(results, std::back_inserter(report.metrics));
}

void compare(Job& job, Worker& worker, const ModelFile& file, SharedBaseline* shared,
             Report& report) {
  const Assessment& plan = job.assessment;
  std::optional<Model> written =
      job.recipe.has_result() ? std::optional(load_result(file, job.model)) : std::nullopt;
  if (written) job.set_carried_aside(*written);
  release_idle_memory();
  Deployment deployment(job, worker, written ? *written : job.model,
                        written ? file : job.recipe.model);
  deployment.evaluate([&](const Candidate& baseline, const Candidate& compressed) {
    const Comparison models{worker, baseline, compressed, shared};
    if (plan.source != "eval") return spot_check(models, plan, report);
    report.eval_samples = plan.data->sample_count();
    report.metrics = measure(models, plan, plan.data.get(), plan.metrics);
  });
  report.runtime = deployment.conclude(report.multiply_adds.baseline);
  if (written && job.team.is_coordinator() && misses_a_gate(report)) {
    report.diagnosis = diagnose(report.steps, job.model, *written, *job.recipe.target);
  }
}

// With another seed than the steps', which may have been fitted to theirs.
void write_text_to_measure(Job& job) {
  StepContext context = job.step_context();
  context.seed = ~context.seed;
  Assessment& plan = job.assessment;
  plan.data = with_own_text(job.model, nullptr, {kTokensAtOneLook}, context).data;
  plan.sample_tokens = plan.data->read(0).inputs.begin()->second.dim(1);
}

// Only evaluation data asks for a folder that every rank can see. The figures are the same.
void compare_on_first_rank(Job& job, const ModelFile& file, Report& report) {
  if (!job.team.is_coordinator()) return;
  Team nobody_else(make_single_process_communicator());
  Worker alone(nobody_else, job.worker.device(), job.threads);
  compare(job, alone, file, nullptr, report);
}

}  // namespace

Assessment plan_assessment(Job& job) {
  const bool has_eval = job.recipe.splits.contains("eval");
  Assessment plan{.metrics = has_eval ? job.recipe.metrics : named_commands(job)};
  if (std::ranges::any_of(job.plans, &StepPlan::learns_anew)) plan.evidence = Evidence::kLabels;
  if (has_eval || job.recipe.has_result()) choose_samples(job, plan);
  if (job.recipe.compressed) try_given_model(job, plan);
  if (!plan.data) {
    if (job.recipe.has_result() && plan.metrics.empty()) {
      log_warning(
          "the result cannot be measured, since the recipe has no data and the model takes no "
          "made-up inputs; add `eval: PATH` under `data`");
    }
    job.worker.check_commands(options_of(plan.metrics));
    return plan;
  }

  // Other splits' labels count only as a step reads them.
  const bool labels_apply = has_eval && (!job.carried || job.carried->keeps_first_output());
  plan.metrics = add_default_metrics(std::move(plan.metrics), job.model, *job.data.trial,
                                     labels_apply ? plan.data.get() : nullptr);
  // On noise, a classifier's best scores are near ties.
  if (plan.source == kMadeUpSource && is_floating(job.data.trial->outputs.front().dtype())) {
    std::erase_if(plan.metrics,
                  [](const MetricEntry& each) { return each.options.name == "agreement"; });
  }
  add_metric_of_training(job, plan);
  const OutputKind kind = output_kind(job.model, *job.data.trial);
  plan.outputs_line_up = lines_up(kind);
  if (const Trial& trial = *job.data.trial; kind == OutputKind::kLogits) {
    const NamedTensors& sample = trial.whole_sample.empty() ? trial.inputs : trial.whole_sample;
    plan.sample_tokens = sample.at(token_input(job.model)).dim(-1);
    add_perplexity(job, plan);
  }
  require_settled_classes(job, plan.source, options_of(plan.metrics));
  if (has_eval) {
    plan.shared_with = find_split_within_eval(job);
    if (labels_apply) explain_lack_of_labels(plan.metrics, *plan.data);
    in_context(job.recipe.splits.at("eval").where,
               [&] { job.worker.check_metrics(job.model, *plan.data, options_of(plan.metrics)); });
  } else {
    job.worker.check_commands(options_of(plan.metrics));
    if (plan.sample_tokens == 0)
      plan.sample_cost = multiply_adds_per_sample(job.model, job.data.trial);
  }
  if (job.recipe.has_default_gate) add_gates(job, plan);
  // A trial on made-up inputs shows nothing of the real sizes.
  if (!job.recipe.splits.contains(plan.source)) job.data.trial.reset();
  return plan;
}

void assess(Job& job, const ModelFile& written, SharedBaseline* shared, Report& report) {
  const Assessment& plan = job.assessment;
  if (plan.metrics.empty()) return;
  if (plan.source == kOwnTextSource) write_text_to_measure(job);
  report.measured_on = plan.source;
  report.eval_shared_with = plan.shared_with;
  report.outputs_line_up = plan.outputs_line_up;
  const ModelFile file = job.recipe.compressed.value_or(written);
  int64_t is_hidden = !job.recipe.steps.empty() && !std::filesystem::exists(file.path) ? 1 : 0;
  job.team.max({&is_hidden, 1});
  if (is_hidden != 0) {
    compare_on_first_rank(job, file, report);
  } else {
    compare(job, job.worker, file, shared, report);
  }
  if (plan.evidence == Evidence::kLabels && job.recipe.has_default_gate &&
      !has_gate_of_users(job) && std::ranges::none_of(plan.metrics, reads_labels)) {
    log_warning(
        "the result is not meant to be like the original, and there are no labels to judge it by, "
        "so it has no gate; add labelled `eval` data, and name a metric that fits them");
  }
  if (plan.evidence != Evidence::kOriginal) return;
  for (const MetricResult& result : report.metrics) {
    if (is_at_chance(result.entry, result.scores.baseline)) {
      refuse_baseline(job.recipe.splits.at(plan.source), result.entry, result.scores.baseline);
    }
  }
}

}  // namespace wring
