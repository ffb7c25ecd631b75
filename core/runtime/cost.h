#pragma once

#include <map>
#include <string>

#include "core/graph/graph.h"

namespace wring {

// Multiply-adds of each convolution, product, attention and recurrent node in one run, by node
// name.
//
// With `inputs`, the model is run on them, so every shape and trip count is real. Without, an
// input's first axis is 1 if it is dynamic, and its other dynamic axes are `free_size`. Shapes are
// then inferred; if some stay unknown, the model is run on inputs of ones, and if it cannot be,
// those nodes are left out.
std::map<std::string, int64_t> count_multiply_adds(const Model& model, const NamedTensors& inputs);
std::map<std::string, int64_t> count_multiply_adds(const Model& model, int64_t free_size = 1);

// Whether only the first axis of each input may vary, so that the cost of a sample is fixed.
bool has_fixed_sample_shape(const Model& model);

// The elements of a constant, or of all of a model's. Constants of int64 and bool hold shapes,
// indices and masks, which nobody trained, and count as none.
int64_t count_parameters(const Tensor& constant);
int64_t count_parameters(const Model& model);

}  // namespace wring
