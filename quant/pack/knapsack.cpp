// The groups are taken one by one. A partial choice is kept unless another is no larger and no
// costlier, or it would lose to a known answer even if the other groups could mix their options.
#include "quant/pack/knapsack.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace wring {
namespace {

// Of the costs' magnitude: what rounding may do to their sums.
constexpr double kCostTolerance = 1e-12;

// An option, or the sum of one from each of the first few groups.
struct Selected {
  int64_t bytes = 0;
  double cost = 0;
  uint32_t option = 0;  // of the latest group
  uint32_t before = 0;  // the place of the choice that it extends
};
using Frontier = std::vector<Selected>;  // bytes rise, and costs fall

Frontier undominated(std::vector<Selected> all) {
  std::ranges::stable_sort(all, {},
                           [](const Selected& each) { return std::pair(each.bytes, each.cost); });
  Frontier kept;
  for (const Selected& each : all) {
    if (kept.empty() || each.cost < kept.back().cost) kept.push_back(each);
  }
  return kept;
}

// A step along the lower convex hull of one group's options.
struct Upgrade {
  size_t turn;  // of its group
  int64_t bytes;
  double saving;

  double rate() const { return saving / static_cast<double>(bytes); }
};

std::vector<Upgrade> upgrades_of(const Frontier& options, size_t turn) {
  std::vector<Upgrade> hull;
  for (size_t at = 1; at < options.size(); ++at) {
    Upgrade next{turn, options[at].bytes - options[at - 1].bytes,
                 options[at - 1].cost - options[at].cost};
    for (; !hull.empty() && hull.back().rate() <= next.rate(); hull.pop_back()) {
      next.bytes += hull.back().bytes;
      next.saving += hull.back().saving;
    }
    hull.push_back(next);
  }
  return hull;
}

// What some groups can do with a number of bytes, by taking the best upgrades first.
class GreedyRest {
 public:
  GreedyRest(std::span<const Frontier> groups, const std::vector<Upgrade>& upgrades) : steps_(1) {
    for (const Frontier& options : groups) {
      steps_[0].bytes += options.front().bytes;
      steps_[0].cost += options.front().cost;
    }
    for (const Upgrade& each : upgrades) {
      steps_.push_back({steps_.back().bytes + each.bytes, steps_.back().cost - each.saving});
    }
  }

  bool fits(int64_t bytes) const { return bytes >= steps_.front().bytes; }

  // A cost that no choice is under, and one that a choice has. The bytes must fit.
  std::pair<double, double> costs(int64_t bytes) const {
    const auto next = std::ranges::upper_bound(steps_, bytes, {}, &KnapsackOption::bytes);
    const KnapsackOption& last = next[-1];
    if (next == steps_.end()) return {last.cost, last.cost};
    const double share =
        static_cast<double>(bytes - last.bytes) / static_cast<double>(next->bytes - last.bytes);
    return {std::lerp(last.cost, next->cost, share), last.cost};
  }

 private:
  std::vector<KnapsackOption> steps_;
};

class KnapsackSearch {
 public:
  explicit KnapsackSearch(const std::vector<std::vector<KnapsackOption>>& groups) {
    std::vector<Frontier> all;
    for (const std::vector<KnapsackOption>& group : groups) {
      std::vector<Selected> options;
      for (const auto& [bytes, cost] : group) {
        options.push_back({bytes, cost, static_cast<uint32_t>(options.size())});
        tolerance_ += kCostTolerance * std::abs(cost);
      }
      order_.push_back(all.size());
      all.push_back(undominated(std::move(options)));
      least_bytes_ += all.back().front().bytes;
    }
    // With the coarsest settled first, the bounds on the rest are tight.
    std::ranges::stable_sort(order_, std::greater(), [&](size_t group) {
      return all[group].back().bytes - all[group].front().bytes;
    });
    for (const size_t group : order_) {
      std::ranges::copy(upgrades_of(all[group], groups_.size()), std::back_inserter(upgrades_));
      groups_.push_back(std::move(all[group]));
    }
    std::ranges::stable_sort(upgrades_, std::greater(), &Upgrade::rate);
  }

  std::vector<size_t> solve(int64_t capacity) && {
    std::vector<Frontier> frontiers{Frontier(1)};
    for (size_t turn = 0; turn < groups_.size(); ++turn) {
      frontiers.push_back(extend(frontiers.back(), turn, std::max(capacity, least_bytes_)));
    }
    std::vector<size_t> chosen(groups_.size());
    size_t place = frontiers.back().size() - 1;
    for (size_t turn = groups_.size(); turn-- > 0;) {
      chosen[order_[turn]] = frontiers[turn + 1][place].option;
      place = frontiers[turn + 1][place].before;
    }
    return chosen;
  }

 private:
  Frontier extend(const Frontier& so_far, size_t turn, int64_t capacity) {
    std::erase_if(upgrades_, [&](const Upgrade& each) { return each.turn == turn; });
    const GreedyRest rest{std::span(groups_).subspan(turn + 1), upgrades_};
    std::vector<Selected> longer;
    for (uint32_t before = 0; before < so_far.size(); ++before) {
      for (const Selected& option : groups_[turn]) {
        const Selected next{so_far[before].bytes + option.bytes, so_far[before].cost + option.cost,
                            option.option, before};
        if (!rest.fits(capacity - next.bytes)) break;
        const auto [least, reached] = rest.costs(capacity - next.bytes);
        best_known_ = std::min(best_known_, next.cost + reached);
        if (next.cost + least <= best_known_ + tolerance_) longer.push_back(next);
      }
    }
    return undominated(std::move(longer));
  }

  std::vector<size_t> order_;      // the caller's groups, by turn
  std::vector<Frontier> groups_;   // by turn
  std::vector<Upgrade> upgrades_;  // of the groups still to come, the best first
  int64_t least_bytes_ = 0;
  double tolerance_ = 0;
  double best_known_ = std::numeric_limits<double>::infinity();
};

}  // namespace

std::vector<size_t> solve_knapsack(const std::vector<std::vector<KnapsackOption>>& groups,
                                   int64_t capacity) {
  return KnapsackSearch(groups).solve(capacity);
}

}  // namespace wring
