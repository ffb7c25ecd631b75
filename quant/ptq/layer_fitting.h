#pragma once

#include <map>
#include <optional>
#include <string>

#include "quant/observations.h"
#include "quant/place/insertion.h"
#include "quant/place/placement.h"

// What is decided of each placed layer: its weights' grid, and its corrected bias.
namespace wring {

// Gives every layer the user's scales, or else ones that only hold their place. Throws InputError
// if the user's do not suit the layer.
void sketch_layers(const Placement& placement, const PlacementInput& input, Decisions& decisions);

// The same, but it fits the other scales and corrects the biases. Returns the weights' relative
// rounding noise, by layer.
using NoiseByLayer = std::map<std::string, std::optional<double>>;
NoiseByLayer fit_layers(const Placement& placement, const PlacementInput& input,
                        const Observations& seen, const Divide& divide, Decisions& decisions);

}  // namespace wring
