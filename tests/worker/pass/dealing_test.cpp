#include "worker/pass/dealing.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>

namespace wring {
namespace {

struct SimulatedRank {
  int64_t threads;
  double seconds_a_batch;
  std::deque<int64_t> waiting;
  std::vector<double> ends;  // of the batches that its threads are at
  int64_t finished = 0;

  void begin_batches(double now) {
    for (; std::ssize(ends) < threads && !waiting.empty(); waiting.pop_front()) {
      ends.push_back(now + seconds_a_batch);
    }
  }

  // Returns when it last finished a batch.
  double run_until(double time) {
    double last = 0;
    while (!ends.empty() && std::ranges::min(ends) <= time) {
      last = std::ranges::min(ends);
      ends.erase(std::ranges::min_element(ends));
      ++finished;
      begin_batches(last);
    }
    return last;
  }

  RankLoad load() const { return {threads, std::ssize(waiting) + std::ssize(ends), finished}; }
};

// The seconds that a pass takes, if no rank joins a round early.
double simulate(std::vector<SimulatedRank> ranks, int64_t batches) {
  std::vector<Backlog> backlogs(ranks.size(), {.end = batches});
  std::vector<int64_t> dealt;
  double end = 0;
  for (Standing standing; backlogs[0].count() > 0;) {
    standing.ranks.clear();
    for (const SimulatedRank& rank : ranks) standing.ranks.push_back(rank.load());
    standing.undealt = backlogs[0].count();
    const std::vector<int64_t> counts = count_deal(standing);
    for (int at = 0; at < std::ssize(ranks); ++at) {
      for (const int64_t batch : deal_to(at, counts, backlogs[at])) {
        ranks[at].waiting.push_back(dealt.emplace_back(batch));
      }
      ranks[at].begin_batches(standing.seconds);
    }
    standing.undealt = backlogs[0].count();
    standing.seconds += seconds_to_next_round(standing);
    for (SimulatedRank& rank : ranks) end = std::max(end, rank.run_until(standing.seconds));
  }
  for (SimulatedRank& rank : ranks) end = std::max(end, rank.run_until(HUGE_VAL));
  std::vector<int64_t> all(batches);
  std::iota(all.begin(), all.end(), 0);
  std::ranges::sort(dealt);
  EXPECT_EQ(dealt, all);
  return end;
}

TEST(Dealing, ASlowRankDoesNotSetThePace) {
  for (const double seconds : {0.002, 0.05, 3.0}) {
    const double ideal = 32 * seconds / 1.25;
    EXPECT_LT(simulate({{1, seconds}, {1, 4 * seconds}}, 32), 1.12 * ideal);
    EXPECT_LT(simulate({{1, 4 * seconds}, {1, seconds}}, 32), 1.12 * ideal);
  }
}

TEST(Dealing, AnyRanksEndWithinTwoSlowBatchesOfTheIdeal) {
  std::mt19937 random(1);
  std::uniform_real_distribution<double> slowness(0.02, 0.2);
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<SimulatedRank> ranks(1 + random() % 12);
    double pace = 0;
    double slowest = 0;
    for (SimulatedRank& rank : ranks) {
      rank = {1 + static_cast<int64_t>(random() % 4), slowness(random)};
      pace += static_cast<double>(rank.threads) / rank.seconds_a_batch;
      slowest = std::max(slowest, rank.seconds_a_batch);
    }
    const auto batches = static_cast<int64_t>(1 + random() % 900);
    EXPECT_LE(simulate(ranks, batches), 1.02 * batches / pace + 2.01 * slowest) << trial;
  }
}

TEST(Dealing, LongTasksGoOnlyToIdleThreadsWhateverTheyHaveFinished) {
  const Standing standing{{{1, 0, 1}, {1, 1, 9}}, 2, 100, /*is_tasks=*/true};
  EXPECT_THAT(count_deal(standing), testing::ElementsAre(1, 0));
}

TEST(Dealing, LeftoversComeFirstAndRanksTakeTurns) {
  Backlog backlog{{7, 2}, 10, 20};
  EXPECT_THAT(deal_to(0, std::vector<int64_t>{3, 1}, backlog), testing::ElementsAre(2, 10, 11));
  EXPECT_EQ(backlog.count(), 8);
}

}  // namespace
}  // namespace wring
