#pragma once

#include "quant/pack/strip_factor.h"
#include "quant/round/reconstruction.h"

// Chooses the codes and scales of a matrix, whose columns are a whole number of a scheme's blocks.
// A scheme that shares factors takes those of these rows in `shared`, or else fits them to these
// rows alone; see shared_factors.h.
namespace wring {

struct RoundedRows {
  BlockCodes coded;
  // Sums of squares: of the weights' errors, and of the weights.
  double error = 0;
  double energy = 0;
};

// With the least error in the weights themselves, which are [outputs, columns].
RoundedRows round_blocks(const Tensor& weights, const BlockScheme& scheme,
                         const Tensor& shared = {}, Device& device = host());

// With the least error in the layer's output, by error feedback, on the device that holds `factor`.
// The blocks with the largest inputs go first, and likewise a block's groups and a group's columns.
// `owed` is undefined, or what solve_in_place() makes of a Reconstruction's slope, which is then
// [columns in the factor's order, outputs].
RoundedRows solve_blocks(const Tensor& weights, const StripFactor& factor, const Tensor& owed,
                         const BlockScheme& scheme, const Tensor& shared = {});

// The same, for a `problem` with one group of channels.
RoundedRows solve_blocks(const Reconstruction& problem, const BlockScheme& scheme);

}  // namespace wring
