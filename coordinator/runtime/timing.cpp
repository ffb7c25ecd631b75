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
// A session's first run finds out what memory it needs, and its second touches that anew.
constexpr int kRunsToSettle = 3;
// Settling may take this many times the whole timing's seconds.
constexpr double kPatience = 5;

class Race {
 public:
  Race(const Model& original, const Batch& batch, const TimingOptions& options)
      : original_(original),
        batch_(batch),
        threads_(options.threads),
        seconds_of_figure_(options.seconds / (4 * kTurns)),
        seconds_to_settle_(options.seconds * kPatience),
        one_(first_samples(1)) {}

  // Keeps in `speed` the best of its figures and this turn's.
  void take_turn(DeployedModel& model, ModelSpeed& speed) {
    const std::shared_ptr<const RuntimeSession> session = model.session_with(threads_);
    const auto time = [&](const Batch& samples, int most_runs) {
      NamedTensors inputs = model.inputs_for(samples);
      for (auto& [name, input] : inputs) input = row_major(input);
      return least_seconds([&] { session->run(inputs, session->outputs()); },
                           {most_runs, seconds_of_figure_, seconds_to_settle_});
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
  double seconds_to_settle_;
  Batch one_;
  std::optional<Batch> many_;  // as many samples as the first turn shows that there is time for
};

}  // namespace

double least_seconds(const std::function<void()>& run, const RunBudget& budget) {
  double least = HUGE_VAL;
  const Stopwatch all;
  for (int runs = 1; runs <= budget.most_runs; ++runs) {
    const Stopwatch one;
    run();
    least = std::min(least, one.seconds());
    if (all.seconds() >= (runs < kRunsToSettle ? budget.seconds_to_settle : budget.seconds)) break;
  }
  return least;
}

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
