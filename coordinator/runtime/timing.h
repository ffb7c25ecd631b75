#pragma once

#include <functional>

#include "coordinator/runtime/account.h"
#include "coordinator/runtime/deployed_model.h"

namespace wring {

struct TimingOptions {
  int threads = 1;
  double seconds = 0;  // in all; a slow model still runs a few times
};

struct RunBudget {
  int most_runs = 1;
  double seconds = 0;            // after which no run starts, once there have been three
  double seconds_to_settle = 0;  // the same, before then
};

// The time of the fastest run, since whatever else the machine does can only add to one.
double least_seconds(const std::function<void()>& run, const RunBudget& budget);

// Times the models in turns, on the first samples of `batch`. `baseline` may be null, or the same
// as `compressed`. Their engines are of no use afterwards. Throws Error if the runtime fails.
Speeds time_models(DeployedModel* baseline, DeployedModel& compressed, const Model& original,
                   const Batch& batch, const TimingOptions& options);

}  // namespace wring
