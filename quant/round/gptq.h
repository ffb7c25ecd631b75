#pragma once

#include "quant/formats/weights.h"
#include "quant/round/reconstruction.h"

namespace wring {

struct GptqResult {
  Tensor weights;  // on the grids
  Grids grids;
};

// Rounds one column at a time, and moves the columns still to come to make up for its error
// (Frantar et al., "GPTQ", arXiv 2210.17323). The columns with the largest inputs go first, and the
// grids are fixed beforehand, so blocks stay runs of neighbours. A weight that is zero stays so.
// The problem has no slope.
GptqResult gptq(const Reconstruction& problem, int64_t taps, const NumberFormat& format);

}  // namespace wring
