#pragma once

#include <map>
#include <string>

#include "core/stats/tensor_stats.h"
#include "quant/placement.h"

namespace wring {

using StatsByTensor = std::map<std::string, TensorStats>;

// A grid for each placed tensor. Copies of one tensor, and tensors that the recipe ties, share a
// grid, which covers the range chosen for each, and so their scale's storage. `stats` has every
// placed tensor but constants. Throws InputError if the recipe gives or ties grids in a way that
// cannot be met.
std::map<std::string, Quantizer> choose_activation_grids(const Placement& placement,
                                                         const PlacementInput& input,
                                                         const StatsByTensor& stats);

// The values that the tensor's one reader can tell apart. No codes need be spent on the rest.
Interval relevant_values(const std::string& tensor, const GraphIndex& index);

}  // namespace wring
