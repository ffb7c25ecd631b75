#include "compression/train/rate_choice.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/base/arithmetic.h"
#include "core/base/text.h"
#include "core/graph/quantizer.h"
#include "core/runtime/preparation.h"
#include "worker/pass/resumable.h"
#include "worker/train/encoding.h"
#include "worker/train/set_aside.h"
#include "worker/worker.h"

namespace wring {
namespace {

constexpr int64_t kJudgementsOfRun = 4;
constexpr double kToleranceOfTeachers = 0.15;
constexpr double kToleranceOfLabels = 0.05;  // much of that loss is noise that nothing can learn

// They are read about ten times, forward only, which then costs under a tenth of a long run.
int64_t samples_to_judge_by(const TrainingSettings& settings, const TrainingData& data) {
  if (settings.batches_aside) {
    return *settings.batches_aside * divide_up(data.sample_count(), data.batch_count());
  }
  const TrainingOptions& loop = settings.loop;
  const double read = static_cast<double>(count_iterations(loop, data)) *
                      static_cast<double>(loop.accumulate * data.batch_size());
  return static_cast<int64_t>(std::clamp(read / 64, 32.0, 4096.0));
}

bool trains_rounded_weights(const TrainingProblem& problem) {
  NameSet rounded;
  for_each_node(problem.model.graph, [&](const Node& node) {
    if (is_quantizer(node)) rounded.insert(node.inputs[0]);
  });
  return std::ranges::any_of(problem.parameters,
                             [&](const Parameter& each) { return rounded.contains(each.name); });
}

RateSearch make_rate_search(const Pass& pass, const TrainingProblem& problem,
                            const TrainingSettings& settings, const Judge& aside) {
  // Random weights need no gentle start, and their batch norms' statistics lag behind a trial.
  if (settings.initialize_randomly) {
    return {.loss_of = [](const TrainedModel& trial) { return *trial.log.curve.back().loss; }};
  }
  RateSearch search{
      .tolerance = problem.make_label_check ? kToleranceOfLabels : kToleranceOfTeachers,
      .rounds_weights = trains_rounded_weights(problem),
      .loss_of = [&](const TrainedModel& trial) { return aside.score(trial.model); }};
  if (!problem.masking.grow) {
    search.given_loss =
        recall(pass.journal, "the loss as given", [&] { return aside.score(problem.model); });
  }
  return search;
}

OutcomeTable tabulate_trials(const RateChoice& choice) {
  OutcomeTable table{"rate_trials", {"learning_rate", "steps", "loss"}};
  for (const auto& [rate, loss] : choice.trials) table.rows.push_back({rate, choice.steps, loss});
  return table;
}

std::string describe_training(const RateChoice& choice, const TrainingLog& log,
                              const std::string& judged_on) {
  std::string text =
      fmt::format("{} at a rate of {:g}", count_of(log.iterations, "step"), *choice.rate);
  if (!choice.trials.empty()) {
    text += fmt::format(", from {}", count_of(std::ssize(choice.trials), "trial"));
  }
  if (log.kept_iteration == 0) {
    return text + fmt::format("; kept the model as it started, since no step bettered its {} on {}",
                              log.metric, judged_on);
  }
  const auto kept = std::ranges::find(log.curve, log.kept_iteration, &CurvePoint::iteration);
  return text + fmt::format("; kept step {}, the best by {} on {}: from {:.4g} to {:.4g}",
                            log.kept_iteration, log.metric, judged_on, *log.curve.front().metric,
                            *kept->metric);
}

}  // namespace

RatedTraining train_at_chosen_rate(const TrainingProblem& problem, const std::vector<Loss>& excess,
                                   const TrainingSettings& settings, const StepContext& context,
                                   const std::optional<Judge>& on_tune) {
  const Pass pass = context.worker.pass();
  const TrainingData& all = *context.train;
  TrainingOptions loop = settings.loop;
  const PartedData parts = set_aside(all, samples_to_judge_by(settings, all), context.seed);
  const TrainingData& data = on_tune ? all : *parts.rest;
  const int64_t iterations = count_iterations(loop, data);
  TrainingProblem judged = problem;
  if (!excess.empty()) judged.losses = excess;
  const Judge aside{
      .metric = "loss",
      .higher_is_better = false,
      .score = [&](const Model& model) { return mean_loss(pass, judged, model, *parts.aside); },
      .data =
          count_of(parts.aside->sample_count(), parts.are_apart ? "sample" : "training sample") +
          (parts.are_apart ? " set aside" : "")};

  const RateChoice choice = recall(pass.journal, kChoosingTheRate, [&] {
    if (!settings.finds_rate) {
      return settings.batches_aside ? RateChoice{loop.schedule.learning_rate} : RateChoice();
    }
    const RateSearch search = make_rate_search(pass, problem, settings, aside);
    // Nothing can be judged by such samples. Training on them says which step they spoil.
    if (search.given_loss && std::isnan(*search.given_loss)) return RateChoice();
    return find_learning_rate(pass, problem, *parts.rest, loop, iterations, search);
  });
  if (!choice.rate) {
    TrainedModel trained = train(pass, problem, all, loop, on_tune);
    return {std::move(trained.model), {.training = std::move(trained.log)}};
  }

  loop.schedule.learning_rate = *choice.rate;
  if (!on_tune) loop.tune_every = divide_up(iterations, kJudgementsOfRun);
  const Judge judge = on_tune.value_or(aside);
  TrainedModel trained = train(pass, problem, data, loop, judge);
  StepOutcome outcome{.tables = {tabulate_trials(choice)}};
  if (trained.log.failure.empty()) {
    outcome.summary = describe_training(choice, trained.log, judge.data);
  }
  outcome.training = std::move(trained.log);
  return {std::move(trained.model), std::move(outcome)};
}

}  // namespace wring
