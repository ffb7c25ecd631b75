#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

namespace wring {

// The batches that one rank holds in a pass, shared by its compute threads and the team's thread.
class Hand {
 public:
  struct Tally {
    int64_t held = 0;  // dealt, and not finished
    int64_t finished = 0;
    int64_t samples = 0;  // in the finished
  };

  // For compute threads. take() waits for a batch, and gives nothing once the hand is closed.
  std::optional<int64_t> take();
  // Runs `work`, which counts the batch in some total, unless the hand is closed before its turn.
  void play(int64_t batch, int64_t samples, const std::function<void()>& work);
  void fail(const std::exception_ptr& failure);  // closes it too

  // The rest are for the team's thread.
  void add(std::span<const int64_t> batches);
  // Until it holds fewer than `batches`, or for `seconds`. Throws the first failure, as does
  // hold().
  Tally wait(int64_t batches, double seconds);
  // Lets no more work begin until release(), and waits for what has.
  void hold();
  void release();
  // The batches that it holds, and the samples of the others, at one moment.
  std::pair<std::vector<int64_t>, int64_t> unfinished();
  void close();

 private:
  std::mutex mutex_;
  std::condition_variable wakes_threads_;
  std::condition_variable wakes_team_;
  std::deque<int64_t> waiting_;
  std::set<int64_t> taken_;
  Tally tally_;
  int64_t playing_ = 0;
  int64_t awaited_ = 0;
  bool is_held_ = false;
  bool is_closed_ = false;
  std::exception_ptr failure_;
};

}  // namespace wring
