#pragma once

#include "quant/pack/codebook_rounding.h"
#include "quant/pack/grid_search.h"

namespace wring {

// What GridSearch does, for a scheme with a codebook and multiples. It rounds a group with each
// multiple, and keeps the one of least error.
class CodebookSearch {
 public:
  // `scheme` must outlive it.
  explicit CodebookSearch(const BlockScheme& scheme);

  GroupGrids fit_factors(const std::vector<GroupProblem>& groups);
  GroupGrids search(const GroupProblem& group, const GroupGrids& factors);

  const std::vector<Lanes>& levels() const { return levels_; }
  const LevelLadder& ladder() const { return unconstrained_.ladder(); }

 private:
  const BlockScheme& scheme_;
  HalvedCodebook halved_;
  GridSearch unconstrained_;  // it takes the levels one weight at a time, which is far quicker
  std::vector<Lanes> levels_;
  std::vector<Lanes> tried_;
};

}  // namespace wring
