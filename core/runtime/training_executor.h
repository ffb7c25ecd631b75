#pragma once

#include <string>
#include <vector>

#include "core/runtime/training_problem.h"
#include "core/runtime/training_segments.h"

namespace wring {

// Computes a problem's tensors with its TrainingNodes, from parameters that are given each time.
class TrainingExecutor {
 public:
  // `batch` stands for the one that the calling thread runs. It must outlive the executor, and the
  // records of gradients that it makes.
  TrainingExecutor(const TrainingProblem& problem, Device& device, MicroBatch& batch);

  // Those of the problem's that its tensors depend on, in the order in which they are first read.
  const std::vector<Parameter>& parameters() const { return parameters_; }

  // `inputs` must fit the model. `values` has one tensor for each of parameters().
  MarkedTensors run(const NamedTensors& inputs, PaddingTrace trace, const Tensors& values) const;

 private:
  Device& device_;
  std::vector<std::string> inputs_;

  std::vector<std::string> tensors_;
  std::vector<Parameter> parameters_;
  RecomputingPlan plan_;
};

// The part of `model` that computes `tensors`, which become its outputs.
Model computing(Model model, const std::vector<std::string>& tensors);

}  // namespace wring
