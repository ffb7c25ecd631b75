#pragma once

#include <vector>

#include "quant/pack/packing_plan.h"
#include "quant/round/reconstruction.h"
#include "worker/sweep.h"

// What the layers of one round read, and what they fall short by, as each rank holds it for its own
// batches. Their products are summed afterwards, a band at a time, so that no rank holds a whole
// sum.
namespace wring {

struct RoundLayer {
  const LayerToPack* packed;
  Tensor shared_factors;  // as solve_blocks() takes them, for all outputs
  bool has_bias = false;  // it takes up any error in the mean, and leaves the weights what varies
};

// By batch: [rows, any], in the precision of products. Undefined for a batch with no rows, or of
// another rank. Some rows may be zeros that count for nothing.
using HeldRows = Tensors;

// An input, for the layers that read it alike.
struct HeldInput {
  const BlockScheme* scheme;
  int64_t rows = 0;  // of all ranks; 0, with nothing below, if there were none or some not finite
  std::vector<int64_t> order;
  HeldRows values;   // their columns in that order; less their means, if the layers have biases
  Tensor means;      // then [1, columns], in the layers' own order
  double scale = 0;  // from a sum of products to a curvature
  // What the reference's input has more, in the layers' own order; empty unless they aim by that.
  HeldRows shortfall;
};

struct HeldLayer {
  size_t input;
  // What the reference's sum has more than the layer's would with float weights; empty unless it
  // aims by that.
  HeldRows shortfall;
  // For one with a bias that aims: the means of what the reference has more in its input, [columns,
  // 1], and in the other operand of any sum, [outputs, 1].
  Tensor input_drift;
  Tensor addend_drift;
};

struct HeldRound {
  std::vector<HeldInput> inputs;
  std::vector<HeldLayer> layers;
};

// A collective: two passes over the stored activations, which run the `slices` of the sweep's stop.
// Padding counts in nothing. What does not fit a fixed amount of memory goes to the temporary
// folder.
HeldRound hold_rows(Sweep& sweep, Sweep::Slices slices, const std::vector<RoundLayer>& layers,
                    const Pass& pass);

// That amount, on the host.
inline constexpr int64_t kHeldBytesInMemory = int64_t{64} << 20U;

}  // namespace wring
