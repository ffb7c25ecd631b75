#pragma once

#include "coordinator/runtime/account.h"
#include "coordinator/runtime/deployed_model.h"

namespace wring {

struct TimingOptions {
  int threads = 1;
  double seconds = 0;  // in all; a slow model still runs a few times
};

// Times the models in turns, on the first samples of `batch`. `baseline` may be null, or the same
// as `compressed`. Their engines are of no use afterwards. Throws Error if the runtime fails.
Speeds time_models(DeployedModel* baseline, DeployedModel& compressed, const Model& original,
                   const Batch& batch, const TimingOptions& options);

}  // namespace wring
