#pragma once

#include <string>
#include <vector>

#include "core/stats/layer_moments.h"
#include "worker/sweep.h"

namespace wring {

// A node of a sweep's slice that has a LayerMatrix.
struct MomentsRequest {
  std::string layer;
  Shape weight_shape;
};

// A collective: one pass over the stored activations, which runs the `slices` of the sweep's stop.
// With a reference, y is the output of its node of the same name.
//
// Padding counts in nothing. A layer with far more rows than columns gives a seeded sample of them,
// drawn evenly from all batches. Each layer takes about 14 bytes for each entry of its Gram matrix,
// so ask for a few at a time.
std::vector<LayerMoments> gather_moments(Sweep& sweep, Sweep::Slices slices,
                                         const std::vector<MomentsRequest>& requests,
                                         uint64_t seed);

}  // namespace wring
