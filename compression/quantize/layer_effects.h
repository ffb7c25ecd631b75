#pragma once

#include <set>
#include <string>
#include <vector>

#include "compression/effect/fidelity.h"
#include "compression/step.h"
#include "quant/effect/rounding_sites.h"

// What each of a step's roundings does to the model's outputs, for the report.
namespace wring {

// For measure_effects(), so that an effect is a share of its output's energy.
std::vector<double> equal_importance(const Departure& departure);

// Gives `outcome` a table of the effects, and the output noise of each layer but the `raised`.
void record_effects(const std::vector<RoundingSite>& sites, const std::vector<SiteEffect>& effects,
                    const std::set<std::string>& raised, StepOutcome& outcome);

}  // namespace wring
