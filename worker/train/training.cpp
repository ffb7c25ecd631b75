#include "worker/train/training.h"

#include <algorithm>
#include <cmath>

#include "core/base/arithmetic.h"
#include "core/base/context.h"
#include "core/base/log.h"
#include "core/base/stopwatch.h"
#include "core/base/text.h"
#include "core/graph/encoding.h"
#include "core/stats/metric.h"
#include "core/tensor/layout.h"
#include "worker/comm/communicator.h"
#include "worker/comm/team.h"
#include "worker/pass/resumable.h"
#include "worker/train/encoding.h"
#include "worker/train/trainer.h"

namespace wring {

namespace {

constexpr int64_t kPointsInCurve = 50;
constexpr int64_t kFewestJudgements = 4;
constexpr double kSecondsBetweenLines = 10;
constexpr const char* kNothingCounts =
    "every label was ignored or masked; check `ignore_label` and `mask`";

int64_t count_batches(const TrainingOptions& options, const TrainingData& data) {
  if (options.iterations) return *options.iterations * options.accumulate;
  return std::max<int64_t>(1,
                           std::llround(options.epochs * static_cast<double>(data.batch_count())));
}

class TrainingRun {
 public:
  TrainingRun(const Pass& pass, const TrainingProblem& problem, const TrainingData& data,
              const TrainingOptions& options, const std::optional<Judge>& judge)
      : pass_(pass),
        base_(problem.model),
        masking_(problem.masking),
        data_(data),
        options_(options),
        judge_(judge),
        name_(options.is_trial ? "trying a rate" : "training"),
        batches_(count_batches(options, data)),
        iterations_(count_iterations(options, data)),
        log_every_(options.log_every.value_or(divide_up(iterations_, kPointsInCurve))),
        judge_every_(
            options.tune_every.value_or(std::min(divide_up(data.batch_count(), options.accumulate),
                                                 divide_up(iterations_, kFewestJudgements)))),
        micro_batch_(choose_micro_batch(data, options.micro_batch, pass.device)),
        seating_(Seating::of(pass.team, pass.threads)),
        reader_(data, batches_, micro_batch_, seating_, pass.team.rank()),
        trainer_(problem, data, options.optimizer, pass, seating_) {}

  TrainedModel run() && {
    (options_.is_trial ? log_debug : log_info)(
        fmt::format("{}: {}, over {} samples in batches of up to {}", name_,
                    count_of(iterations_, "step"), data_.sample_count(), data_.batch_size()));
    if (!options_.is_trial) explain_idle_ranks();
    Journal::Scope scope(
        pass_.journal, fmt::format("{}, {} steps", name_, iterations_), [this] { return state(); },
        [this] { trainer_state_ = trainer_.gather_state(); });
    if (const std::optional<JournalEntry> earlier = scope.take_earlier()) restore(earlier->state);
    if (judge_) log_.metric = judge_->metric;
    grow_masks();
    review();
    while (log_.iterations < iterations_ && log_.failure.empty()) {
      pass_.checkpoint_if_needed();
      take_step();
      review();
    }
    if (!judge_ && log_.failure.empty()) consider(iterations_);
    if (judge_) {
      log_info(fmt::format("training: keeping step {}, whose {} on {} is {:.6g}",
                           log_.kept_iteration, log_.metric, judge_->data, best_score_));
    }
    if (!counted_anything_ && log_.failure.empty() && !options_.is_trial) {
      throw InputError("{}", kNothingCounts);
    }
    return {std::move(*kept_), std::move(log_)};
  }

 private:
  void explain_idle_ranks() const {
    const int64_t count = divide_up(data_.batch_size(), micro_batch_);
    if (count >= pass_.team.size()) return;
    const std::string why = data_.why_indivisible();
    const char* remedy = micro_batch_ > 1 && !data_.fixed_rows()
                             ? "lower `micro_batch`, or raise `batch_size`"
                             : "raise `batch_size`";
    log_info(fmt::format("training: a batch makes {} of up to {}, for {} ranks; {}",
                         count_of(count, "micro-batch", "micro-batches"), micro_batch_,
                         pass_.team.size(),
                         why.empty() ? fmt::format("to use all, {}", remedy) : why));
  }

  void take_step() {
    const double rate = learning_rate_at(options_.schedule, log_.iterations, iterations_);
    const Trainer::Outcome outcome = trainer_.step(
        std::min(options_.accumulate, batches_ - reader_.batches_read()),
        [this] { return reader_.next(); }, rate);
    is_reviewed_ = false;
    spoilt_ = outcome.spoilt;
    // The update that led here is to blame as likely as the batch, so it is taken back.
    if (!spoilt_.empty()) return trainer_.undo_last_update();
    counted_anything_ |= outcome.losses.counts_anything();
    since_point_.add(outcome.losses);
    ++log_.iterations;
    grow_masks();
  }

  // Judges and logs the last step. A checkpoint may fall within the judge's pass, so nothing
  // changes before that has ended.
  void review() {
    if (is_reviewed_) return;
    if (!spoilt_.empty()) {
      stop();
    } else if (log_.iterations > 0) {
      log_step();
    } else if (judge_) {
      add_point({.metric = consider(0)});
    }
    is_reviewed_ = true;
  }

  void log_step() {
    const int64_t done = log_.iterations;
    const bool judges = judge_ && (done % judge_every_ == 0 || done == iterations_);
    if (!judges && done % log_every_ != 0 && done != iterations_) return;
    CurvePoint point{
        done,
        static_cast<double>(reader_.batches_read()) / static_cast<double>(data_.batch_count()),
        learning_rate_at(options_.schedule, done - 1, iterations_), since_point_.loss()};
    for (const LossSums::Term& term : since_point_.terms) {
      point.terms.emplace_back(term.name, term.mean());
    }
    if (judges) point.metric = consider(done);
    since_point_ = {};
    add_point(std::move(point));
  }

  void grow_masks() {
    if (!masking_.grow || masking_round_ == masking_.rounds) return;
    const int64_t ramp = std::llround(masking_.ramp * static_cast<double>(iterations_));
    const int64_t round = ramp == 0 ? masking_.rounds : log_.iterations * masking_.rounds / ramp;
    if (round == masking_round_) return;
    masking_round_ = round;
    trainer_.grow_masks(static_cast<double>(round) / static_cast<double>(masking_.rounds));
  }

  void stop() {
    consider(std::max<int64_t>(log_.iterations - 1, 0));
    log_.failure = fmt::format(
        "the {} was not finite in step {} of {}, so training stopped with the state after step {}; "
        "lower `learning_rate`, set `clip_norm`, or look for NaN in the data",
        spoilt_, log_.iterations + 1, iterations_, log_.kept_iteration);
  }

  // Keeps the present state, unless the judge prefers an earlier one. Returns its score.
  std::optional<double> consider(int64_t iteration) {
    Model model = trainer_.model();
    const Journal::Scope judging(pass_.journal, fmt::format("judging step {}", iteration));
    const double score = judge_ ? judge_->score(model) : NAN;
    const bool is_no_worse =
        std::isnan(best_score_) ||
        (judge_ && (judge_->higher_is_better ? score >= best_score_ : score <= best_score_));
    if (is_no_worse) {
      kept_ = std::move(model);
      // A state whose masks have yet to grow gives way to any later one.
      best_score_ = masking_.grow && masking_round_ < masking_.rounds ? NAN : score;
      log_.kept_iteration = iteration;
    }
    return judge_ ? std::optional(score) : std::nullopt;
  }

  void add_point(CurvePoint point) {
    std::string line = fmt::format("{}: step {} of {}", name_, point.iteration, iterations_);
    if (point.loss) line += fmt::format(", epoch {:.2f}, loss {:.5g}", point.epoch, *point.loss);
    if (point.metric) {
      line += fmt::format(", {} on {} {:.6g}", log_.metric, judge_->data, *point.metric);
    }
    const int64_t left = iterations_ - point.iteration;
    if (const int64_t timed = point.iteration - resumed_at_; timed > 0 && left > 0) {
      const double rest = clock_.seconds() / static_cast<double>(timed) * static_cast<double>(left);
      line += fmt::format(", about {:.0f} s left", rest);
    }
    const bool is_shown = point.metric || (left == 0 && !options_.is_trial) ||
                          since_line_.seconds() >= kSecondsBetweenLines;
    if (is_shown) since_line_ = {};
    (is_shown ? log_info : log_debug)(line);
    log_.curve.push_back(std::move(point));
  }

  Blob state() {
    std::optional<Model> kept;
    if (kept_) kept = base_.left_out_of(*kept_);
    return encode_large(log_, masking_round_, since_point_.terms, counted_anything_, spoilt_,
                        is_reviewed_, kept, best_score_, std::exchange(trainer_state_, {})());
  }

  void restore(std::string_view state) {
    Blob of_trainer;
    decode(state, log_, masking_round_, since_point_.terms, counted_anything_, spoilt_,
           is_reviewed_, kept_, best_score_, of_trainer);
    if (kept_) base_.put_back(*kept_);
    trainer_.restore(of_trainer);
    reader_.skip(std::min(log_.iterations * options_.accumulate, batches_));
    resumed_at_ = log_.iterations;
    log_info(fmt::format("{}: going on after step {}", name_, resumed_at_));
  }

  const Pass& pass_;
  BaseConstants base_;
  const MaskSchedule& masking_;
  const TrainingData& data_;
  const TrainingOptions& options_;
  const std::optional<Judge>& judge_;
  std::string name_;
  int64_t batches_;
  int64_t iterations_;
  int64_t log_every_;
  int64_t judge_every_;
  int64_t micro_batch_;
  Seating seating_;
  ShareReader reader_;
  Trainer trainer_;
  Journal::Save trainer_state_;  // from its gathering until the checkpoint is written

  TrainingLog log_;
  int64_t masking_round_ = -1;
  LossSums since_point_;
  bool counted_anything_ = false;
  std::string spoilt_;  // of the last step, as in Trainer::Outcome
  bool is_reviewed_ = false;
  std::optional<Model> kept_;
  double best_score_ = NAN;
  int64_t resumed_at_ = 0;
  Stopwatch clock_;
  Stopwatch since_line_;
};

// Says where the label is written, if `work` finds a bad one in a batch of `data`.
template <typename Work>
auto locating_labels(const Dataset& data, const Batch& batch, const Work& work) {
  try {
    return work();
  } catch (const LabelError& error) {
    throw BatchError("{}: {}", data.locate_label(batch.first_sample + error.row()), error.what());
  }
}

// A problem's loss, for its model as that runs outside training. Threads may share it.
class LossMeter {
 public:
  LossMeter(const TrainingProblem& problem, const Model& model, Device& device)
      : problem_(problem), feeder_(problem, model, device) {}

  LossInputs inputs(const Batch& batch) const { return feeder_(batch); }

  std::vector<LossTerm> terms(const Dataset& data, const Batch& batch) const {
    return locating_labels(data, batch, [&] { return loss_terms(problem_, inputs(batch)); });
  }

 private:
  const TrainingProblem& problem_;
  LossFeeder feeder_;
};

// The inputs are read only if a label seems bad, since the mask may yet show that it is padding.
int64_t check_batch(const LabelCheck& check, const Dataset& data, int64_t index) {
  try {
    return check(data.read_labels(index), {});
  } catch (const LabelError&) {
    const Batch batch = data.read(index);
    const Tensor mask = mask_of_samples(batch);
    return locating_labels(data, batch, [&] { return check(batch.labels, mask); });
  }
}

// Returns whether any may count. Each rank takes a run of batches, so the lowest rank that fails
// has the first bad label.
bool check_labels(Team& team, const LabelCheck& check, const Dataset& data) {
  int64_t counted = 0;
  team.guard([&] {
    const int64_t end = data.batch_count() * (team.rank() + 1) / team.size();
    for (int64_t batch = data.batch_count() * team.rank() / team.size(); batch < end; ++batch) {
      counted += check_batch(check, data, batch);
    }
    team.sum({&counted, 1});
  });
  return counted > 0;
}

void take_trial_step(const Pass& pass, const TrainingProblem& problem, const TrainingData& data,
                     const Share& share) {
  Team alone(make_single_process_communicator());
  const Seating seating({pass.threads});
  Trainer trainer(problem, data, {.kind = OptimizerKind::kSgd, .momentum = 0},
                  {alone, pass.journal, pass.announce, pass.device, pass.threads, pass.precision},
                  seating);
  trainer.step(1, [&] { return share; }, 0);
}

std::string total_key(size_t term) { return fmt::format("weighted total {}", term); }
std::string count_key(size_t term) { return fmt::format("count {}", term); }

}  // namespace

TrainedModel train(const Pass& pass, const TrainingProblem& problem, const TrainingData& data,
                   const TrainingOptions& options, const std::optional<Judge>& judge) {
  TrainedModel result;
  pass.team.guard([&] { result = TrainingRun(pass, problem, data, options, judge).run(); });
  return result;
}

int64_t count_iterations(const TrainingOptions& options, const TrainingData& data) {
  return divide_up(count_batches(options, data), options.accumulate);
}

void rehearse(const Pass& pass, const TrainingProblem& problem, const TrainingData& data,
              const Dataset* judged_on) {
  const Share share = first_samples(data);
  // It comes first because it checks the inputs against the model, which a step does not.
  const LossInputs example =
      LossMeter(problem, problem.model, pass.device).inputs(share.own.front());
  take_trial_step(pass, problem, data, share);

  const LabelCheck check = problem.make_label_check ? problem.make_label_check(example) : nullptr;
  if (check && !check_labels(pass.team, check, *data.in_file_order()) &&
      problem.losses.size() == 1) {
    throw InputError("{}", kNothingCounts);
  }
  if (judged_on == nullptr) return;
  in_context("data.tune", [&] {
    LossMeter(problem, problem.model, pass.device).terms(*judged_on, judged_on->read(0));
    if (check) check_labels(pass.team, check, *judged_on);
  });
}

double mean_loss(const Pass& pass, const TrainingProblem& problem, const Model& model,
                 const Dataset& data) {
  MetricState whole;
  pass.team.guard([&] {
    const LossMeter meter(problem, model, pass.device);
    std::vector<MetricState> by_thread(pass.threads);
    const PassTotal total = total_in(whole, [&] {
      MetricState own;
      for (MetricState& state : by_thread) own.merge(std::exchange(state, {}));
      for (const std::string& bytes : pass.team.all_gather(encode(own))) {
        whole.merge(decoded<MetricState>(bytes));
      }
    });
    pass.run("evaluating", data, total, [&](int thread, const Batch& batch) {
      const std::vector<LossTerm> terms = meter.terms(data, batch);
      for (size_t i = 0; i < terms.size(); ++i) {
        by_thread[thread].sums[total_key(i)].add(terms[i].weight * terms[i].total.item<double>());
        by_thread[thread].sums[count_key(i)].add(terms[i].count);
      }
    });
  });
  LossSums sums;
  for (size_t i = 0; whole.sums.contains(count_key(i)); ++i) {
    sums.terms.push_back({.total = whole.sum(total_key(i)), .count = whole.sum(count_key(i))});
  }
  return sums.loss();
}

}  // namespace wring
