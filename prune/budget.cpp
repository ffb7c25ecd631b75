#include "prune/budget.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

namespace wring {
namespace {

constexpr int64_t kWidestAlignment = 16;  // floats in an AVX-512 register

// Moves each group along its ladder of allowed counts, one rung at a time.
class Sharing {
 public:
  Sharing(const ChannelGroups& groups, const Budget& budget, int64_t widest_alignment)
      : groups_(groups.groups), budget_(budget) {
    for (size_t group = 0; group < groups_.size(); ++group) {
      ladders_.push_back(make_ladder(groups_[group], budget.leeway[group], widest_alignment));
      rungs_.push_back(std::ssize(ladders_.back()) - 1);
      counts_.push_back(ladders_.back().back());
    }
    cost_ = budget.cost(counts_);
    descend();
    give_back();
    while (miss() > 0 && move_nearer()) {
    }
  }

  const UnitCounts& counts() const { return counts_; }

  // How far the cost is outside the tolerance.
  double miss() const {
    return std::max(std::abs(cost() - budget_.target) - kBudgetTolerance * budget_.target, 0.0);
  }

 private:
  static std::vector<int64_t> make_ladder(const Group& group, const Leeway& leeway,
                                          int64_t widest_alignment) {
    if (leeway.fixed) return {*leeway.fixed};
    std::vector<int64_t> ladder = allowed_counts(
        group, leeway.align.value_or(std::min(default_alignment(group), widest_alignment)));
    std::erase_if(ladder, [&](int64_t count) {
      return share(group.units - count, group.units) > leeway.max_ratio;
    });
    return ladder;
  }

  double cost() const { return static_cast<double>(cost_); }

  int64_t cost_around(size_t group) const {
    return budget_.cost_around ? budget_.cost_around(counts_, group) : budget_.cost(counts_);
  }

  bool can_move(size_t group, int64_t rungs) const {
    return rungs_[group] + rungs >= 0 && rungs_[group] + rungs < std::ssize(ladders_[group]);
  }

  void move(size_t group, int64_t rungs) {
    cost_ -= cost_around(group);
    rungs_[group] += rungs;
    counts_[group] = ladders_[group][rungs_[group]];
    cost_ += cost_around(group);
  }

  // Of the group's next rung down; the lower, the sooner it is taken. Infinite if it saves nothing.
  double price(size_t group) {
    const int64_t from = counts_[group];
    const double before = cost();
    move(group, -1);
    const int64_t to = counts_[group];
    const double saving = before - cost();
    move(group, 1);
    if (saving <= 0) return INFINITY;
    if (budget_.losses.empty()) return 1 - share(from + to, 2 * groups_[group].units);
    return (budget_.losses[group][to] - budget_.losses[group][from]) / saving;
  }

  // Savings only shrink as other groups do, so a price in the queue is never too high.
  void descend() {
    using Offer = std::pair<double, size_t>;
    std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
    for (size_t group = 0; group < groups_.size(); ++group) {
      if (can_move(group, -1)) offers.emplace(price(group), group);
    }
    while (!offers.empty() && cost() > budget_.target) {
      const auto [quoted, group] = offers.top();
      offers.pop();
      const double actual = price(group);
      if (std::isinf(actual)) continue;
      if (actual <= quoted) move(group, -1);
      if (can_move(group, -1)) offers.emplace(price(group), group);
    }
  }

  // Spends what the last rung overshot, on the dearest rungs that fit.
  void give_back() {
    for (;;) {
      std::optional<std::pair<double, size_t>> dearest;
      for (size_t group = 0; group < groups_.size(); ++group) {
        if (!can_move(group, 1)) continue;
        move(group, 1);
        if (cost() <= budget_.target) dearest = std::max(dearest, {{price(group), group}});
        move(group, -1);
      }
      if (!dearest) return;
      move(dearest->second, 1);
    }
  }

  // Tries one group a rung up, by itself and with each other group a rung down.
  bool move_nearer() {
    struct Move {
      std::pair<double, double> miss_and_price;
      size_t up;
      std::optional<size_t> down;
    };
    std::optional<Move> best;
    const double before = miss();
    const auto consider = [&](const Move& option) {
      if (option.miss_and_price.first >= before) return;
      if (!best || option.miss_and_price < best->miss_and_price) best = option;
    };
    for (size_t up = 0; up < groups_.size(); ++up) {
      if (!can_move(up, 1)) continue;
      move(up, 1);
      const double refund = price(up);
      consider({{miss(), -refund}, up, std::nullopt});
      for (size_t down = 0; down < groups_.size(); ++down) {
        if (down == up || !can_move(down, -1)) continue;
        const double charge = price(down);
        if (std::isinf(charge)) continue;
        move(down, -1);
        consider({{miss(), charge - refund}, up, down});
        move(down, 1);
      }
      move(up, -1);
    }
    if (!best) return false;
    move(best->up, 1);
    if (best->down) move(*best->down, -1);
    return true;
  }

  const std::vector<Group>& groups_;
  const Budget& budget_;
  std::vector<std::vector<int64_t>> ladders_;
  std::vector<int64_t> rungs_;
  UnitCounts counts_;
  int64_t cost_ = 0;
};

}  // namespace

double share(int64_t part, int64_t whole) {
  return whole == 0 ? 1 : static_cast<double>(part) / static_cast<double>(whole);
}

int64_t default_alignment(const Group& group) {
  const int64_t channels = group.units * group.width;
  if (group.kind == GroupKind::kHeads || channels < 16) return 1;
  if (channels < 32) return 4;
  return channels < 128 ? 8 : kWidestAlignment;
}

std::vector<int64_t> allowed_counts(const Group& group, int64_t align) {
  const int64_t step = std::lcm(align / std::gcd(align, group.width), group.granularity);
  std::vector<int64_t> counts;
  for (int64_t count = step; group.is_prunable() && count < group.units; count += step) {
    counts.push_back(count);
  }
  counts.push_back(group.units);
  return counts;
}

int64_t count_for_ratio(const Group& group, double ratio, int64_t align) {
  constexpr double kTie = 1e-9;
  const double wanted = static_cast<double>(group.units) * (1 - ratio) - kTie;
  return std::ranges::min(allowed_counts(group, align), {}, [&](int64_t count) {
    return std::abs(static_cast<double>(count) - wanted);
  });
}

KeptUnits keep_best(const ChannelGroups& groups, const UnitScores& scores,
                    const UnitCounts& counts) {
  KeptUnits kept = all_units(groups);
  for (size_t group = 0; group < kept.size(); ++group) {
    if (counts[group] == groups.groups[group].units) continue;
    kept[group] = best_units(groups.groups[group], scores[group], counts[group]);
  }
  return kept;
}

// Harm grows faster than the scores that go, since what is left must stand in for them. So their
// sum is divided by the share that stays, which also keeps a group from being emptied.
LossCurve loss_from_scores(std::vector<double> scores) {
  std::ranges::sort(scores, std::greater());
  const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
  LossCurve losses(scores.size() + 1);
  double removed = 0;
  for (size_t kept = scores.size(); kept > 1 && total > 0; --kept) {
    removed += scores[kept - 1];
    losses[kept - 1] = removed * total / (total - removed);
  }
  losses[0] = INFINITY;
  return losses;
}

LossCurve loss_from_measurements(const std::map<int64_t, double>& measured, int64_t units) {
  // The units that go for each that stays: harm is nearer to linear in this than in their number.
  const auto odds = [&](int64_t kept) { return share(units - kept, kept); };
  LossCurve losses(units + 1);
  int64_t known = units;
  for (auto point = measured.rbegin(); point != measured.rend(); ++point) {
    const auto [count, loss] = *point;
    const double rise = std::max(loss - losses[known], 0.0);
    for (int64_t kept = count; kept < known; ++kept) {
      losses[kept] =
          losses[known] + rise * (odds(kept) - odds(known)) / (odds(count) - odds(known));
    }
    known = count;
  }
  for (int64_t kept = 1; kept < known && known < units; ++kept) {
    losses[kept] = losses[known] * odds(kept) / odds(known);
  }
  losses[0] = INFINITY;
  return losses;
}

UnitCounts share_budget(const ChannelGroups& groups, const Budget& budget) {
  UnitCounts best;
  double least_miss = INFINITY;
  for (int64_t widest = kWidestAlignment; widest > 0 && least_miss > 0; widest /= 2) {
    const Sharing sharing(groups, budget, widest);
    // Alignment is given up only for a gain that shows.
    const double miss = sharing.miss();
    if (miss > 0 && miss > least_miss - kBudgetTolerance * budget.target) continue;
    least_miss = miss;
    best = sharing.counts();
  }
  return best;
}

}  // namespace wring
