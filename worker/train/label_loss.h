#pragma once

#include <string>
#include <vector>

#include "core/runtime/training_problem.h"
#include "worker/train/training_options.h"

namespace wring {

// In the order of LossKind.
std::vector<std::string> loss_names();

// Adds the loss, its label check, and the tensors that it reads. Throws InputError if the model has
// no such output. The loss throws LabelError for a label that the model cannot predict, and
// InputError for labels that are missing or do not fit.
void add_label_loss(TrainingProblem& problem, const LabelLossOptions& options, double weight);

}  // namespace wring
