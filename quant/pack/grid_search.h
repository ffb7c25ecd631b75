#pragma once

#include "quant/pack/group_rounding.h"

namespace wring {

// Finds a group's scale and offset by rounding it on many grids, with its error feedback, and
// keeping the grid of least error. Each lane is searched by itself. One thread may use it.
class GridSearch {
 public:
  // `scheme` must outlive it.
  explicit GridSearch(const BlockScheme& scheme);

  // For a scheme with multiples: the factors of a block, whose `groups` are given as they would be
  // if none were rounded. It holds them in `scale` and `offset`.
  GroupGrids fit_factors(const std::vector<GroupProblem>& groups);

  // Grids that can be stored: with `factors` if the scheme has multiples or shares those. levels()
  // then has what they round the group to.
  GroupGrids search(const GroupProblem& group, const GroupGrids& factors);

  const std::vector<Lanes>& levels() const { return levels_; }
  const LevelLadder& ladder() const { return ladder_; }

 private:
  void try_ranges(const GroupProblem& group);
  void try_zero_points(const GroupProblem& group);
  void try_extremes(const GroupProblem& group);
  void try_neighbours(const GroupProblem& group);
  void try_grids(const GroupProblem& group, const GroupGrids& grids);
  float snap(float wanted, float factor) const;
  float snap_scale(float wanted, size_t lane) const;
  float snap_offset(float wanted, size_t lane) const;

  const BlockScheme& scheme_;
  LevelLadder ladder_;
  const GroupGrids* factors_ = nullptr;  // null while any grid will do
  GroupGrids best_;
  Lanes least_error_{};
  std::vector<Lanes> levels_;
  std::vector<Lanes> scratch_;
};

}  // namespace wring
