#pragma once

#include <map>
#include <string>

#include "core/graph/graph.h"

namespace wring {

// Multiply-adds of each convolution, product and recurrent node in one run, by node name.
//
// With `inputs`, the model is run on them, so every shape and trip count is real. Without, shapes
// are inferred with every dynamic axis of the inputs at 1, and a node whose shapes stay unknown is
// left out.
std::map<std::string, int64_t> count_multiply_adds(const Model& model, const NamedTensors& inputs);
std::map<std::string, int64_t> count_multiply_adds(const Model& model);

// The elements of a constant, or of all of a model's. Constants of int64 and bool hold shapes,
// indices and masks, which nobody trained, and count as none.
int64_t count_parameters(const Tensor& constant);
int64_t count_parameters(const Model& model);

}  // namespace wring
