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

// The models take turns, so that a busy moment falls on both. A turn has several runs, of which the
// first fills the caches.
constexpr int kTurns = 4;
constexpr int kFewestTurns = 2;
constexpr int kMostRunsInTurn = 12;
constexpr double kRunThatNeedsNoCache = 0.2;  // seconds

struct Contestant {
  const DeployedModel* model;
  const RuntimeSession* session;
};

// Of each, the least seconds of a run: whatever else the machine does can only add to them.
std::vector<double> race(const std::vector<Contestant>& contestants, const Batch& batch,
                         double seconds) {
  const double seconds_of_turn = seconds / kTurns / static_cast<double>(contestants.size());
  std::vector<double> least(contestants.size(), HUGE_VAL);
  const Stopwatch whole;
  for (int turn = 0; turn < kTurns && (turn < kFewestTurns || whole.seconds() < seconds); ++turn) {
    for (size_t at = 0; at < contestants.size(); ++at) {
      const auto [model, session] = contestants[at];
      NamedTensors inputs = model->inputs_for(batch);
      for (auto& [name, input] : inputs) input = row_major(input);
      const Stopwatch of_turn;
      for (int run = 0; run < kMostRunsInTurn; ++run) {
        const Stopwatch of_run;
        session->run(inputs, session->outputs());
        least[at] = std::min(least[at], of_run.seconds());
        if (of_turn.seconds() >= (run > 0 ? seconds_of_turn : kRunThatNeedsNoCache)) break;
      }
    }
  }
  return least;
}

Batch with_first_rows(const Model& model, const Batch& batch, int64_t count) {
  const std::optional<NamedTensors> rows = first_rows(model, batch, count);
  return rows ? Batch{.samples = count, .rows = count, .inputs = *rows} : batch;
}

}  // namespace

Speeds time_models(DeployedModel* baseline, DeployedModel& compressed, const Model& original,
                   const Batch& batch, const TimingOptions& options) {
  std::vector<Contestant> contestants;
  if (baseline != nullptr && baseline != &compressed) {
    contestants.push_back({baseline, &baseline->session_with(options.threads)});
  }
  contestants.push_back({&compressed, &compressed.session_with(options.threads)});

  Batch one = with_first_rows(original, batch, 1);
  std::vector<double> latencies;
  try {
    latencies = race(contestants, one, options.seconds);
  } catch (const Error&) {  // an export may have fixed the batch size within the graph
    latencies = race(contestants, one = batch, options.seconds);
  }
  // As many samples as leave each model a few runs.
  const auto affordable = static_cast<int64_t>(options.seconds / (2 * kTurns) / latencies.front());
  const Batch many = one.rows == batch.rows || affordable < 2
                         ? one
                         : with_first_rows(original, batch, std::bit_floor<uint64_t>(affordable));
  const std::vector<double> times =
      many.rows == one.rows ? latencies : race(contestants, many, options.seconds);

  const auto rows = static_cast<double>(many.rows);
  Speeds speeds{.compressed = {latencies.back(), rows / times.back()},
                .threads = options.threads,
                .batch_size = many.rows};
  if (baseline != nullptr) speeds.baseline = {latencies.front(), rows / times.front()};
  return speeds;
}

}  // namespace wring
