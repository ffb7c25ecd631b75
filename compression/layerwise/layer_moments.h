#pragma once

#include <string>
#include <vector>

#include "core/stats/layer_moments.h"
#include "worker/worker.h"

namespace wring {

// A node of the main graph that has a LayerMatrix.
struct MomentsRequest {
  std::string layer;
  Shape weight_shape;
};

// A collective of `worker`: one pass over the data, which runs `model` only as far as the last of
// the layers. With a `reference`, y is the output of its node of the same name.
//
// Padding counts in nothing. A layer with far more rows than columns gives a seeded sample of them,
// drawn evenly from all batches. Each layer takes about 14 bytes for each entry of its Gram matrix,
// so ask for a few at a time.
std::vector<LayerMoments> gather_moments(const Model& model, const Model* reference,
                                         const std::vector<MomentsRequest>& requests,
                                         const Dataset& data, uint64_t seed, Worker& worker);

}  // namespace wring
