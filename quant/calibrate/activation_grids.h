#pragma once

#include <map>
#include <string>

#include "quant/observations.h"
#include "quant/place/placement.h"

namespace wring {

NumberFormat grid_format(const LayerSettings& settings, const Target& target);

// Why a tensor cannot be quantized, or "".
std::string unfitness(const TensorStats& stats);

// The range that a constant, or a tensor that was seen and is not unfit, would have by itself.
Interval calibrated_range(const std::string& tensor, const LayerSettings& settings,
                          const PlacementInput& input, const Observations& seen);

// Finds that range for every placed tensor, side by side, and leaves it in `seen` for later calls.
void calibrate_ahead(const Placement& placement, const PlacementInput& input, const Divide& divide,
                     Observations& seen);

// A grid for each placed tensor. Copies of one tensor, and tensors that the recipe ties, share a
// grid, which covers the range chosen for each, and so their scale's storage. `seen` has every
// placed tensor but constants. Throws InputError if the recipe gives or ties grids in a way that
// cannot be met.
std::map<std::string, Quantizer> choose_activation_grids(const Placement& placement,
                                                         const PlacementInput& input,
                                                         const Observations& seen);

// The values that the tensor's one reader can tell apart. No codes need be spent on the rest.
Interval relevant_values(const std::string& tensor, const GraphIndex& index);

}  // namespace wring
