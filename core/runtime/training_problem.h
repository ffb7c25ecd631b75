#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/runtime/executor.h"
#include "core/runtime/training_node.h"

namespace wring {

// A constant that the optimizer updates.
struct Parameter {
  std::string name;
  bool decays = true;
  double rate_multiplier = 1;
  Tensor units;  // if defined, it broadcasts to the constant, and multiplies each element's steps
};

// One part of the loss, over one micro-batch. The loss of a step is the weighted sum, over its
// parts, of all the totals over all the counts.
struct LossTerm {
  std::string name;
  Tensor total;  // a tracked scalar
  double count;
  double weight = 1;
};

// What a loss may look at: one micro-batch.
struct LossInputs {
  NamedTensors tensors;  // those that the problem lists
  NamedTensors labels;   // empty if the data has none
  // For each of `tensors`: bool, false at padding, which broadcasts to it; or undefined.
  NamedTensors valid;
  Tensor mask;  // the same for the batch's positions
};

// Gives the same terms, in the same order, every time. Threads call it at once.
using Loss = std::function<std::vector<LossTerm>(const LossInputs&)>;

// Throws what a loss would for a bad one among a batch's labels, without running the model.
// Returns how many count.
using LabelCheck = std::function<int64_t(const NamedTensors& labels, const Tensor& mask)>;

// An input that only training has. The model declares no shape for it.
struct ExtraInput {
  std::string array;           // of Batch::labels, which feeds it
  std::optional<Shape> shape;  // as in known_shape()
};

// Masks that grow as training goes on: before the first step, and then in equally spaced rounds.
struct MaskSchedule {
  // Adds masks to the model as it is then. `progress` runs from 0 to 1. Null if they stay.
  std::function<void(Model& model, double progress)> grow;
  int64_t rounds = 1;
  double ramp = 0;  // the share of the steps that come before the last round
};

// What to minimize, and over what.
struct TrainingProblem {
  Model model;
  std::vector<Parameter> parameters;
  TrainingNodes nodes;
  MaskSchedule masking;              // the model's own masks hold in any case
  std::vector<std::string> tensors;  // of the main graph
  std::vector<Loss> losses;
  // Given inputs that the losses have accepted. It gives null, or is null, if they read no labels.
  std::function<LabelCheck(const LossInputs& example)> make_label_check;
  std::map<std::string, ExtraInput> extra_inputs;  // by name
  // Tensors of the main graph. If there are any, nothing between them is kept for the way back, nor
  // any copy of a weight that is not trained; see RecomputingPlan.
  std::vector<std::string> cuts;
  // Null, or rounds the trained constants of a state to what a file will hold. It adds and removes
  // no node.
  std::function<void(Model&)> settle;

  WeightCopies copies() const { return cuts.empty() ? WeightCopies::kKept : WeightCopies::kPerUse; }
};

}  // namespace wring
