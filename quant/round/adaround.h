#pragma once

#include "core/graph/number_format.h"
#include "quant/round/reconstruction.h"

namespace wring {

// Rounds each weight down or up, whichever serves the layer's output (Nagel et al., "Up or Down?
// Adaptive Rounding for Post-Training Quantization", arXiv 2004.10568). The paper's relaxation runs
// for `iterations` steps of Adam, each on the error over all the data; then weights are flipped one
// at a time, or in short rows two, until no flip helps. A weight that is on the grid, as zero is,
// stays.
//
// The format's codes rise with their values. `grids` are [groups, outputs, blocks]. Returns the
// weights, on them.
Tensor adaround(const Reconstruction& problem, int64_t taps, const NumberFormat& format,
                const Grids& grids, int64_t iterations);

}  // namespace wring
