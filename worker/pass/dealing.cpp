#include "worker/pass/dealing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

#include "worker/pass/seating.h"

namespace wring {
namespace {

// A round waits for the slowest rank, so the others hold up to this much work.
constexpr double kMostSecondsHeld = 0.5;
constexpr double kRoundsInPass = 32;
constexpr double kShortestRound = 0.001;
constexpr double kLongestRound = 0.1;
// A long task is dealt only to an idle thread, which waits for the round.
constexpr double kLongestRoundOfTasks = 0.02;
constexpr int64_t kHeldAlone = 1024;

// A batch in progress counts as half done.
double remaining(const RankLoad& rank) {
  return static_cast<double>(rank.held) -
         static_cast<double>(std::min(rank.held, rank.threads)) / 2;
}

// In batches, over the time that the pass has taken.
double pace(const RankLoad& rank) {
  return static_cast<double>(rank.finished) + static_cast<double>(rank.threads) / 2;
}

// The time that the pass still needs, as a multiple of what it has taken.
double time_left(const Standing& standing) {
  auto work = static_cast<double>(standing.undealt);
  double paces = 0;
  for (const RankLoad& rank : standing.ranks) {
    work += remaining(rank);
    paces += pace(rank);
  }
  return work / paces;
}

// Each batch in turn goes to the rank that would finish it first, as far as `limits` need to know.
std::vector<int64_t> share_out(const Standing& standing, std::span<const int64_t> limits) {
  const std::vector<RankLoad>& ranks = standing.ranks;
  std::vector<int64_t> shares(ranks.size());
  const auto finish = [&](size_t at) {
    const double speed =
        standing.is_tasks ? static_cast<double>(ranks[at].threads) : pace(ranks[at]);
    return std::pair((remaining(ranks[at]) + static_cast<double>(shares[at] + 1)) / speed, at);
  };
  using Finish = std::pair<double, size_t>;
  std::priority_queue<Finish, std::vector<Finish>, std::greater<>> soonest;
  for (size_t at = 0; at < ranks.size(); ++at) soonest.push(finish(at));
  int64_t wanted = std::reduce(limits.begin(), limits.end());
  for (int64_t left = standing.undealt; left > 0 && wanted > 0; --left) {
    const size_t at = soonest.top().second;
    soonest.pop();
    if (shares[at]++ < limits[at]) --wanted;
    soonest.push(finish(at));
  }
  return shares;
}

}  // namespace

int64_t Backlog::take() {
  if (leftovers.empty()) return next++;
  const int64_t batch = leftovers.back();
  leftovers.pop_back();
  return batch;
}

std::vector<int64_t> count_deal(const Standing& standing) {
  if (standing.ranks.size() == 1) {
    const RankLoad& rank = standing.ranks.front();
    return {std::min(standing.undealt, kHeldAlone * rank.threads - rank.held)};
  }
  // No pace is trusted for longer than it has been seen, or for all that is left.
  const double horizon = std::min({1.0, time_left(standing) / 2,
                                   kMostSecondsHeld / std::max(standing.seconds, kShortestRound)});
  std::vector<int64_t> counts;
  for (const RankLoad& rank : standing.ranks) {
    const auto ahead = static_cast<int64_t>(static_cast<double>(rank.finished) * horizon);
    const int64_t wanted = rank.threads * (standing.is_tasks ? 1 : 2) + ahead;
    counts.push_back(std::max<int64_t>(wanted - rank.held, 0));
  }
  const std::vector<int64_t> shares = share_out(standing, counts);
  std::ranges::transform(counts, shares, counts.begin(), std::ranges::min);
  return counts;
}

double seconds_to_next_round(const Standing& standing) {
  const double longest = standing.is_tasks ? kLongestRoundOfTasks : kLongestRound;
  if (standing.undealt == 0 || standing.ranks.size() == 1) return longest;
  const double seconds = standing.seconds * std::min(1.0, time_left(standing));
  return std::clamp(seconds / kRoundsInPass, kShortestRound, longest);
}

std::vector<int64_t> deal_to(int rank, std::span<const int64_t> counts, Backlog& backlog) {
  std::vector<int64_t> own;
  for (int64_t turn = 0, turns = std::ranges::max(counts); turn < turns; ++turn) {
    for (int other = 0; other < std::ssize(counts); ++other) {
      if (turn >= counts[other]) continue;
      const int64_t batch = backlog.take();
      if (other == rank) own.push_back(batch);
    }
  }
  return own;
}

std::vector<int64_t> deal_by_number(int rank, std::span<const RankLoad> ranks, Backlog& backlog) {
  std::vector<int64_t> own;
  if (backlog.count() == 0) return own;
  std::vector<int64_t> threads(ranks.size());
  std::ranges::transform(ranks, threads.begin(), &RankLoad::threads);
  const Stretch share = Seating(threads).share(rank, backlog.end);
  while (backlog.count() > 0) {
    const int64_t batch = backlog.take();
    if (batch >= share.first && batch < share.end) own.push_back(batch);
  }
  return own;
}

}  // namespace wring
