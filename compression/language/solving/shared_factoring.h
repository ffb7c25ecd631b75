#pragma once

#include "compression/language/solving/band_sums.h"
#include "quant/pack/strip_factor.h"

namespace wring {

// A collective. Each strip of each input's curvature is summed to one rank, which factors it and
// then gives it to all. An input with no rows gets no strips. `meanwhile` is called once, when the
// sums are done, to start work that can fill the waits.
std::vector<StripFactor> factor_inputs(const std::vector<HeldInput>& inputs, const BandSums& sums,
                                       const SolverOptions& options, const Pass& pass,
                                       const Seating& seating, std::function<void()> meanwhile);

}  // namespace wring
