#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "worker/train/training.h"

// Finds a run's learning rate from much shorter runs.
//
// A short trial is best at a rate too low for a long run: it pays in full for the noise of its
// steps, and has no time to profit by their length. So the run takes the rate at which trials have
// become worse than the best of them by a stated share. The loss climbs steeply there, so that
// point is also surer than the flat minimum.
namespace wring {

struct RateTrial {
  double rate = 0;
  double loss = 0;  // infinite if it diverged
};

struct RateChoice {
  // Absent if nothing was tried: the run has the options' own rate, and every sample.
  std::optional<double> rate;
  int64_t steps = 0;  // of each trial
  std::vector<RateTrial> trials;
};

inline constexpr const char* kChoosingTheRate = "choosing the learning rate";  // in the journal

struct RateSearch {
  double tolerance = 0;         // that share, for a run that is long enough
  bool rounds_weights = false;  // its steps flip codes, a noise that a falling rate leaves behind
  // Of the model as given, where a trial can be compared with that. 0 is the least possible.
  std::optional<double> given_loss;
  std::function<double(const TrainedModel&)> loss_of;  // a collective
};

// A collective. The trials of a run of `iterations` steps start near the rate of `options`, and
// leave the problem's nodes as they found them.
RateChoice find_learning_rate(const Pass& pass, const TrainingProblem& problem,
                              const TrainingData& data, const TrainingOptions& options,
                              int64_t iterations, const RateSearch& search);

}  // namespace wring
