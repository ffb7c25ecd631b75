#pragma once

#include <array>

#include "core/graph/packed/codebook.h"
#include "core/tensor/rounding/strip_job.h"

// The innermost loop of packing with a codebook: one group of columns, for several outputs at once.
namespace wring {

// A number for each of those outputs.
using Lanes = std::array<float, kOutputsAtOnce>;

// The error of a group is the sum over its columns k of importance[k] * miss[k]^2, where miss[k] is
// targets[k] - rounded[k], plus the sum over j > k of coupling[k, j] * (targets[j] - rounded[j]).
struct GroupProblem {
  std::vector<Lanes> targets;
  std::vector<float> importance;
  std::vector<float> coupling;  // row-major; empty if the columns are independent
};

// A codebook's entries as pairs of halves. Many entries share each half, and so what it costs.
struct HalvedCodebook {
  static constexpr size_t kMostHalves = 81;

  // `codebook` must outlive it. Its entries have 4 or 8 weights.
  explicit HalvedCodebook(const Codebook& codebook);

  const Codebook& codebook;
  std::vector<float> magnitudes;  // [entries, length]
  std::vector<int> first_half;    // by entry: a place in `examples`
  std::vector<int> examples;      // an entry for each first half that there is
  std::vector<int> ends;          // of the runs of entries that have one second half
};

// From the last columns to the first, gives each few the entry that adds least to the group's
// error. Their signs are those of their targets, but for one if the negatives must be even.
// Returns the errors, and fills in `levels` by column. It may give up on a lane whose error reaches
// its bound, and leave that lane's levels unspecified.
Lanes round_to_codebook(const GroupProblem& problem, const HalvedCodebook& halved,
                        const Lanes& scales, const Lanes& bounds, Lanes* levels);

}  // namespace wring
