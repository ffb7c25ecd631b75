#pragma once

#include <array>
#include <vector>

#include "core/graph/packed/block_scheme.h"

// The innermost loop of packing: one group of columns, for several outputs at once.
namespace wring {

inline constexpr size_t kOutputsAtOnce = 32;
// A number for each of those outputs.
using Lanes = std::array<float, kOutputsAtOnce>;

// The levels that a weight may be given.
struct LevelLadder {
  explicit LevelLadder(const BlockScheme& scheme);

  uint8_t code_of(float level) const;

  std::vector<float> levels;  // ascending
  std::vector<uint8_t> codes;
  bool is_even = false;  // they are consecutive integers
};

// The error of a group is the sum over its columns k of importance[k] * miss[k]^2, where miss[k] is
// targets[k] - rounded[k], plus the sum over j > k of coupling[k, j] * (targets[j] - rounded[j]).
struct GroupProblem {
  std::vector<Lanes> targets;
  std::vector<float> importance;
  std::vector<float> coupling;  // row-major; empty if the columns are independent
};

struct GroupGrids {
  Lanes scale{};
  Lanes offset{};
};

// From the last column to the first, gives each the level that makes its miss least. Returns the
// errors. `levels` and `scratch` have an entry for each column.
Lanes round_group(const GroupProblem& problem, const LevelLadder& ladder, const GroupGrids& grids,
                  Lanes* levels, Lanes* scratch);

}  // namespace wring
