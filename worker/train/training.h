#pragma once

#include <functional>
#include <optional>
#include <string>

#include "core/runtime/training_problem.h"
#include "worker/train/training_log.h"
#include "worker/train/training_options.h"

namespace wring {

class Dataset;
class TrainingData;
struct Pass;

// Chooses among the states that training goes through.
struct Judge {
  std::string metric;
  bool higher_is_better = true;
  // A collective. It is given the problem's model, with the state in its constants.
  std::function<double(const Model&)> score;
  std::string data = "tune";  // what it reads, for messages
};

struct TrainedModel {
  Model model;
  TrainingLog log;
};

// A collective, whose result is the same on every rank, and at any number of ranks and
// threads. It is the last state, or the latest of those that `judge` finds best, the first
// included. A loss or gradient that is not finite ends training at the last state that gave finite
// ones.
TrainedModel train(const Pass& pass, const TrainingProblem& problem, const TrainingData& data,
                   const TrainingOptions& options, const std::optional<Judge>& judge);

// The number of optimizer steps that train() takes.
int64_t count_iterations(const TrainingOptions& options, const TrainingData& data);

// A collective, to meet any InputError early: takes one step on a few samples, and reads every
// label. `judged_on` is null, or what mean_loss() will be given.
void rehearse(const Pass& pass, const TrainingProblem& problem, const TrainingData& data,
              const Dataset* judged_on);

// A collective: the problem's loss over `data`, for `model` as it runs outside training.
double mean_loss(const Pass& pass, const TrainingProblem& problem, const Model& model,
                 const Dataset& data);

}  // namespace wring
