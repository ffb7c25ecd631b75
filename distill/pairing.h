#pragma once

#include <string>
#include <vector>

#include "core/runtime/training_problem.h"
#include "distill/losses.h"

namespace wring {

// Tensors of the two main graphs, each by its name in its own model, and the loss between them.
struct Comparison {
  const DistillationLoss* loss = nullptr;
  std::vector<std::string> student;
  std::vector<std::string> teacher;
  DistillationOptions options;
};

// Fills in what `wanted` leaves out, which may make several comparisons of it.
// - With no teacher's tensors, the student's names serve; outputs also pair by position.
// - With no tensors at all, a loss that reads logits takes the outputs that hold class scores, and
//   l2 takes the outputs, or the last tensors before them that gradients can go back from.
// - With no loss either, class scores get soft_label and the rest l2, which is relative if it has
//   to be weighed against another.
// Scores that a Softmax made are replaced by its input. Throws InputError.
std::vector<Comparison> pair_tensors(const TrainingProblem& student, const Model& teacher,
                                     const Comparison& wanted);

// The loss on one rank's tensors. Throws InputError, with the tensors' names, if their shapes do
// not fit.
LossSum compare(const Comparison& comparison, const Operands& operands);

}  // namespace wring
