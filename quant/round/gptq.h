#pragma once

#include "core/graph/number_format.h"
#include "quant/round/reconstruction.h"

namespace wring {

// Rounds one column at a time, and moves the columns still to come to make up for its error
// (Frantar et al., "GPTQ", arXiv 2210.17323). The columns with the largest inputs go first, and the
// grids are fixed beforehand, so blocks stay runs of neighbours. A weight that is zero stays so.
//
// `grids` are [groups, outputs, blocks]. Returns the weights, on them.
Tensor gptq(const Reconstruction& problem, int64_t taps, const NumberFormat& format,
            const Grids& grids, double extra_damping);

}  // namespace wring
