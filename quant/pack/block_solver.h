#pragma once

#include "core/graph/packed/block_scheme.h"
#include "quant/round/reconstruction.h"

// Chooses the codes and scales of a matrix, whose columns are a whole number of a scheme's blocks.
// A scheme that shares factors takes those of these rows in `shared`, or else fits them to these
// rows alone; see shared_factors.h.
namespace wring {

// With the least error in the weights themselves, which are [outputs, columns].
BlockCodes round_blocks(const Tensor& weights, const BlockScheme& scheme,
                        const Tensor& shared = {});

// With the least error in the layer's output, by error feedback. The blocks with the largest inputs
// go first, and likewise a block's groups and a group's columns. A group's grid is chosen when its
// turn comes, for the weights as feedback has left them. `problem` has one group of channels.
BlockCodes solve_blocks(const Reconstruction& problem, const BlockScheme& scheme,
                        const Tensor& shared = {});

}  // namespace wring
