#pragma once

#include <vector>

#include "compression/step.h"
#include "quant/pack/type_choice.h"

namespace wring {

inline constexpr int kPassesOfPricing = 2;

// A collective: the one measurement that types are chosen by, on a few thousand tokens of `data`.
// A cost is the KL divergence, in nats a token, that packing those layers alone would cause.
TypePrices price_types(const Model& model, const std::vector<LayerToPack>& layers,
                       const std::vector<TypeGroup>& groups, const SolverOptions& options,
                       const Dataset& data, const StepContext& context);

}  // namespace wring
