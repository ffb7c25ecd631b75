#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "prune/criteria.h"
#include "prune/groups.h"

// How many units each group keeps.
namespace wring {

using UnitCounts = std::vector<int64_t>;  // by group

// part / whole, or 1 if the whole is 0.
double share(int64_t part, int64_t whole);

// The multiple of channels that vector kernels handle without waste, or less for a narrow group.
int64_t default_alignment(const Group& group);

// Ascending: the counts that leave a multiple of `align` channels, and last, all of the units.
std::vector<int64_t> allowed_counts(const Group& group, int64_t align);

// The allowed count nearest to removing `ratio` of the units. A tie removes more.
int64_t count_for_ratio(const Group& group, double ratio, int64_t align);

// The best `counts` units of each group.
KeptUnits keep_best(const ChannelGroups& groups, const UnitScores& scores,
                    const UnitCounts& counts);

// The harm expected from keeping n of a group's units, for n from 0 to all. It never rises with n.
using LossCurve = std::vector<double>;

// From the scores of the units that would go.
LossCurve loss_from_scores(std::vector<double> scores);
// Between the harm `measured` at some counts, and steeply beyond the lowest of them.
LossCurve loss_from_measurements(const std::map<int64_t, double>& measured, int64_t units);

// What a budget may do with one group.
struct Leeway {
  std::optional<int64_t> fixed;  // its count, if that is settled
  std::optional<int64_t> align;  // absent: the default, or less if the budget needs that
  double max_ratio = 1;
};

inline constexpr double kBudgetTolerance = 0.02;  // relative

struct Budget {
  std::function<int64_t(const UnitCounts&)> cost;  // never falls as a count rises
  double target = 0;
  std::vector<Leeway> leeway;     // by group
  std::vector<LossCurve> losses;  // by group; with none, all groups lose about the same share
  // The cost, less any part that does not change with that group's count. With it, a move takes no
  // longer in a larger model.
  std::function<int64_t(const UnitCounts&, size_t group)> cost_around;
};

// Counts whose cost is within the tolerance of the target, or else as near as it can find. Units go
// first where they do the least harm for what they save.
UnitCounts share_budget(const ChannelGroups& groups, const Budget& budget);

}  // namespace wring
