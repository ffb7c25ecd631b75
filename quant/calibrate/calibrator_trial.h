#pragma once

#include "quant/observations.h"
#include "quant/place/placement.h"

namespace wring {

// Settles `calibrator: auto` in `seen`. It rounds each such tensor by every calibrator's grid, and
// keeps the one that leaves the least squared error in the outputs of the layers that read it.
// Calls `collect` once if any tensor is `auto`; that pass runs each layer once for each grid.
void choose_calibrators(const Placement& placement, const PlacementInput& input,
                        const Collect& collect, Observations& seen);

}  // namespace wring
