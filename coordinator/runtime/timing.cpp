#include "coordinator/runtime/timing.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "coordinator/verdict/trial.h"
#include "core/base/error.h"
#include "core/base/stopwatch.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

// The models take turns, so that a busy moment falls on both. Each turn has a session of its own,
// since an idle one's threads would spin on, and take the other's cores.
constexpr int kTurns = 3;
// A model whose speed matters takes further turns, as time allows.
constexpr int kMostTurns = 12;
constexpr double kLatencyThatMatters = 1e-3;
constexpr int kMostRunsOfSample = 40;
constexpr int kMostRunsOfBatch = 8;
constexpr double kRunThatNeedsNoCache = 0.2;  // seconds; a shorter one is repeated at least once

// Whatever else the machine does can only add to a run's time.
double least_seconds(const RuntimeSession& session, NamedTensors inputs, int most_runs,
                     double seconds) {
  for (auto& [name, input] : inputs) input = row_major(input);
  double least = HUGE_VAL;
  const Stopwatch all;
  for (int run = 0; run < most_runs; ++run) {
    const Stopwatch one;
    session.run(inputs, session.outputs());
    least = std::min(least, one.seconds());
    if (all.seconds() >= (run > 0 ? seconds : kRunThatNeedsNoCache)) break;
  }
  return least;
}

class Race {
 public:
  Race(const Model& original, const Batch& batch, const TimingOptions& options)
      : original_(original),
        batch_(batch),
        threads_(options.threads),
        seconds_of_figure_(options.seconds / (4 * kTurns)),
        one_(first_samples(1)) {}

  // Keeps in `speed` the best of its figures and this turn's.
  void take_turn(DeployedModel& model, ModelSpeed& speed) {
    const std::shared_ptr<const RuntimeSession> session = model.session_with(threads_);
    const auto time = [&](const Batch& samples, int most_runs) {
      return least_seconds(*session, model.inputs_for(samples), most_runs, seconds_of_figure_);
    };
    double latency = 0;
    try {
      latency = time(one_, kMostRunsOfSample);
    } catch (const Error&) {  // an export may have fixed the batch size within the graph
      if (many_) throw;
      latency = time(one_ = batch_, kMostRunsOfSample);
    }
    if (!many_) {
      const auto affordable = static_cast<uint64_t>(seconds_of_figure_ / latency);
      const auto rows = static_cast<int64_t>(std::bit_floor(affordable));
      many_ = rows <= one_.rows ? one_ : first_samples(rows);
    }
    const double of_many = many_->rows == one_.rows ? latency : time(*many_, kMostRunsOfBatch);
    speed = {std::min(speed.latency_seconds, latency),
             std::max(speed.samples_per_second, static_cast<double>(many_->rows) / of_many)};
  }

  int64_t batch_size() const { return many_->rows; }

 private:
  Batch first_samples(int64_t count) const {
    const std::optional<NamedTensors> rows = first_rows(original_, batch_, count);
    return rows ? Batch{.samples = count, .rows = count, .inputs = *rows} : batch_;
  }

  const Model& original_;
  const Batch& batch_;
  int threads_;
  double seconds_of_figure_;  // of one model, in one turn
  Batch one_;
  std::optional<Batch> many_;  // as many samples as the first turn shows that there is time for
};

}  // namespace

Speeds time_models(DeployedModel* baseline, DeployedModel& compressed, const Model& original,
                   const Batch& batch, const TimingOptions& options) {
  Race race(original, batch, options);
  ModelSpeed before{HUGE_VAL};
  ModelSpeed after{HUGE_VAL};
  const Stopwatch whole;
  for (int turn = 0;
       turn < (std::min(before.latency_seconds, after.latency_seconds) < kLatencyThatMatters
                   ? kTurns
                   : kMostTurns);
       ++turn) {
    if (turn > 0 && whole.seconds() >= options.seconds) break;
    if (baseline != nullptr && baseline != &compressed) race.take_turn(*baseline, before);
    race.take_turn(compressed, after);
  }
  Speeds speeds{.compressed = after, .threads = options.threads, .batch_size = race.batch_size()};
  if (baseline != nullptr) speeds.baseline = baseline == &compressed ? after : before;
  return speeds;
}

}  // namespace wring
