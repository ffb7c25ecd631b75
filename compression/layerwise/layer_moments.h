#pragma once

#include <string>
#include <vector>

#include "core/stats/layer_moments.h"
#include "worker/sweep.h"

namespace wring {

// What a layer is to give, if the sweep has a reference.
enum class MomentsAim : uint8_t {
  kNone,    // what its float weights make of its own input
  kOutput,  // the output of the reference's node of the same name
};

// A node of a sweep's slice that has a LayerMatrix.
struct MomentsRequest {
  std::string layer;
  Shape weight_shape;
  MomentsAim aim = MomentsAim::kOutput;
  // With kOutput: an Add in the slice that reads the output, or "". The layer then aims at the
  // reference's sum, and so makes up for the other operand's error too.
  std::string sum;
  // A sample is shared out by the batches' samples, which is unfair if those differ in length.
  bool takes_every_row = false;
};

// A collective: one pass over the stored activations, which runs the `slices` of the sweep's stop.
//
// Padding counts in nothing. A layer with far more rows than columns gives a seeded sample of them,
// drawn evenly from all batches. Each layer takes about 14 bytes for each entry of its Gram matrix,
// so ask for a few at a time.
std::vector<LayerMoments> gather_moments(Sweep& sweep, Sweep::Slices slices,
                                         const std::vector<MomentsRequest>& requests,
                                         uint64_t seed);

}  // namespace wring
