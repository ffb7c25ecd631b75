#pragma once

#include <optional>
#include <vector>

#include "compression/train/training.h"
#include "worker/train/training.h"

namespace wring {

struct RatedTraining {
  Model model;
  StepOutcome outcome;
};

// A collective. Trains at the recipe's rate, or else at one that it finds on samples set aside.
// Those then choose the state to keep too, unless `on_tune` does. `excess` is as in run_training().
RatedTraining train_at_chosen_rate(const TrainingProblem& problem, const std::vector<Loss>& excess,
                                   const TrainingSettings& settings, const StepContext& context,
                                   const std::optional<Judge>& on_tune);

}  // namespace wring
