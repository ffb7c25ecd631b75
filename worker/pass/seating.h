#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace wring {

class Team;

// Consecutive batches, micro-batches or terms of a sum.
struct Stretch {
  int64_t first = 0;
  int64_t end = 0;

  int64_t size() const { return end - first; }
  auto operator<=>(const Stretch&) const = default;
};

// The threads of all ranks, for work that is dealt by number and not by pace.
class Seating {
 public:
  explicit Seating(const std::vector<int64_t>& threads_by_rank);
  // A collective.
  static Seating of(Team& team, int threads);

  int64_t seats() const { return seats_before_.back(); }
  // Of `count` things, in proportion to its threads. Rank 0 has the first.
  Stretch share(int rank, int64_t count) const;
  // Neighbouring tasks go to different ranks, as far as there are any.
  int owner(int64_t task) const { return owners_[task % seats()]; }

 private:
  std::vector<int64_t> seats_before_;  // by rank, and then all
  std::vector<int> owners_;
};

// Calls `work` for each number below `count`, in order, on up to `threads` threads, of which the
// caller's is one. Throws the first failure, once all have stopped.
void side_by_side(int threads, int64_t count, const std::function<void(int64_t)>& work);

}  // namespace wring
