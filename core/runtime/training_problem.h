#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/runtime/training_node.h"

namespace wring {

// A constant that the optimizer updates.
struct Parameter {
  std::string name;
  bool decays = true;
  double rate_multiplier = 1;
};

// One part of the loss, over one rank's samples. The loss of a step is the weighted sum, over its
// parts, of all ranks' totals over all ranks' counts.
struct LossTerm {
  std::string name;
  Tensor total;  // a tracked scalar
  double count;
  double weight = 1;
};

// What a loss may look at: one rank's part of one batch.
struct LossInputs {
  const NamedTensors& tensors;  // those that the problem lists
  const NamedTensors& labels;   // empty if the data has none
  const Tensor& mask;           // bool, false at padding; undefined if there is none
};

// Gives the same terms, in the same order, every time.
using Loss = std::function<std::vector<LossTerm>(const LossInputs&)>;

// What to minimize, and over what.
struct TrainingProblem {
  Model model;
  std::vector<Parameter> parameters;
  TrainingNodes nodes;
  std::vector<std::string> tensors;  // of the main graph
  std::vector<Loss> losses;
};

}  // namespace wring
