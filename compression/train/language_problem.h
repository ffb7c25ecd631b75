#pragma once

#include <vector>

#include "core/runtime/training_problem.h"
#include "core/runtime/weights.h"

// Training the graph that language::build_graph() gave, so that it stays such a graph.
namespace wring {

// Whether `model` is one, with no quantizer in it. Its weights may be float or packed.
bool is_language_graph(const Model& model);

// Whether a product other than the head has packed weights. Such a model is tuned: its scales,
// norms and biases are trained, at a rate that is relative to each. Of any other, all floats are.
bool is_packed_language_graph(const Model& model);

// Those of its constants that can be trained, whatever their type.
std::vector<Weight> language_weights(const Model& model);

// Gives `problem`, whose model is such a graph, its cuts and the parameters for `weights`. Settled
// states have the types that the model had and, but for unused ones, its nodes.
void add_language_parameters(TrainingProblem& problem, const std::vector<Weight>& weights);

}  // namespace wring
