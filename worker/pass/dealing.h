#pragma once

#include <cstdint>
#include <span>
#include <vector>

// Who gets which batch. Ranks report in rounds, and each works out the same deal from the reports.
namespace wring {

// The batches of a pass that no rank holds or has finished.
struct Backlog {
  std::vector<int64_t> leftovers;  // that ranks held at a checkpoint, last first
  int64_t next = 0;
  int64_t end = 0;

  int64_t count() const { return std::ssize(leftovers) + end - next; }
  int64_t take();
};

struct RankLoad {
  int64_t threads = 1;
  int64_t held = 0;  // dealt, and not finished
  int64_t finished = 0;
};

struct Standing {
  std::vector<RankLoad> ranks;
  int64_t undealt = 0;
  double seconds = 0;     // since the pass began
  bool is_tasks = false;  // they differ in length, so a count of them says little of a rank's speed
};

// How many more each rank gets: enough to stay busy until the next round, and none that another
// rank would finish sooner.
std::vector<int64_t> count_deal(const Standing& standing);

// How long a rank with work may wait before it joins the next round.
double seconds_to_next_round(const Standing& standing);

// Takes a deal from `backlog`, one batch to each rank in turn, and returns those of `rank`.
std::vector<int64_t> deal_to(int rank, std::span<const int64_t> counts, Backlog& backlog);

// Empties `backlog`, and returns the batches that belong to `rank` by their numbers alone: its
// share in a Seating, the same in every pass.
std::vector<int64_t> deal_by_number(int rank, std::span<const RankLoad> ranks, Backlog& backlog);

}  // namespace wring
