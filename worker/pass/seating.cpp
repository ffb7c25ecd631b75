#include "worker/pass/seating.h"

#include <atomic>
#include <future>

#include "core/base/arithmetic.h"
#include "worker/comm/team.h"

namespace wring {

Seating::Seating(const std::vector<int64_t>& threads_by_rank) : seats_before_{0} {
  for (const int64_t threads : threads_by_rank) seats_before_.push_back(seats() + threads);
  for (int64_t turn = 0; std::ssize(owners_) < seats(); ++turn) {
    for (int rank = 0; rank < std::ssize(threads_by_rank); ++rank) {
      if (turn < threads_by_rank[rank]) owners_.push_back(rank);
    }
  }
}

Seating Seating::of(Team& team, int threads) {
  std::vector<int64_t> all(team.size());
  all[team.rank()] = threads;
  team.sum(all);
  return Seating(all);
}

Stretch Seating::share(int rank, int64_t count) const {
  return {divide_up(count * seats_before_[rank], seats()),
          divide_up(count * seats_before_[rank + 1], seats())};
}

void side_by_side(int threads, int64_t count, const std::function<void(int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  const auto take_turns = [&] {
    try {
      for (int64_t number = next++; number < count; number = next++) work(number);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> others;
  while (std::ssize(others) + 1 < std::min<int64_t>(threads, count)) {
    others.push_back(std::async(std::launch::async, take_turns));
  }
  take_turns();
  for (std::future<void>& other : others) other.get();
}

}  // namespace wring
