#pragma once

#include "compression/language/solving/held_rows.h"

namespace wring {

// Some or all outputs of a layer.
struct PackedRows {
  Tensor bytes;
  Tensor bias_shift;  // [outputs]; undefined for a layer with no bias
  // As in RoundedRows.
  double error = 0;
  double energy = 0;
  int64_t data_rows = 0;  // that it was solved from; with none, it was rounded to the nearest

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(bytes, bias_shift, error, energy, data_rows);
  }
};

// Those of consecutive outputs as one.
PackedRows join_rows(std::span<const PackedRows> parts);

// For a layer's outputs, with the least error in the weights themselves.
PackedRows pack_nearest(const RoundLayer& layer, int64_t first, int64_t count, Device& device);

// How many of a layer's outputs make one task.
int64_t outputs_of_task(int64_t outputs, Device& device);

// A collective, for the layers at the sweep's stop. They are cut by outputs into tasks, which the
// ranks take in turn; each task's slope is summed to its rank.
std::vector<PackedRows> solve_round(Sweep& sweep, Sweep::Slices slices,
                                    const std::vector<RoundLayer>& layers,
                                    const SolverOptions& options, const Pass& pass);

}  // namespace wring
