#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/worker.h"

namespace wring {

// What one batch's value of a tensor, which has some elements, adds to its sum.
using ActivationTerm = std::function<Tensor(const Batch& batch, size_t tensor, const Tensor& x)>;

// A collective: one pass of a language model, up to its head and with no activation rounded, in
// memory that follows its widest layer. Gives a float32 sum of each of `shapes`, for each of
// `tensors`. Throws InputError if one is not finite.
Tensors sum_over_activations(const std::string& activity, Model model,
                             const std::vector<std::string>& tensors,
                             const std::vector<Shape>& shapes, const ActivationTerm& term,
                             const Dataset& text, Worker& worker);

}  // namespace wring
