#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "core/runtime/training_node.h"
#include "core/stats/exact_sum.h"
#include "worker/pass/pass.h"
#include "worker/pass/seating.h"

namespace wring {

// Threads that run a rank's micro-batches, while the team's thread carries their messages.
//
// A micro-batch runs from start to end unless it waits for a sum over its batch. It then keeps its
// thread and gives up its core, so that the others can come as far.
//
// Messages are of two kinds, each in one order on every rank: those sums, and gradients that nobody
// waits for. Ranks that took different branches may interleave the two differently, so the ranks
// agree before each message which is ready on all of them.
class Exchange final : public MicroBatch {
 public:
  // What `pass` refers to must outlive it.
  explicit Exchange(const Pass& pass) : pass_(pass) {}
  ~Exchange() override;

  struct Work {
    int64_t micro_batches;  // of all ranks
    Stretch own;
    std::function<void(int64_t micro_batch)> compute;
    size_t messages;
    std::function<void(size_t message)> send;  // a collective, for each in its turn
  };
  // A collective, for use inside Team::guard. Throws if the work does on any rank.
  void run(const Work& work);

  // The rest are for `compute` to call.
  int64_t number() const override;
  Tensor sum_over_batch(const Tensor& values) override;
  void begin_node(const Tensor& marks) override;
  Tensor unpadded(const Shape& shape) const override;
  // All of this rank's micro-batches have given their part of it.
  void mark_ready(size_t message);

 private:
  // Of one call of run().
  struct Progress {
    int64_t begun = 0;
    int64_t running = 0;
    int64_t waiting = 0;  // for the next sum
    int64_t finished = 0;
    std::vector<bool> ready;
    size_t sent = 0;
    std::vector<ExactSum> terms;  // of that sum
    bool terms_differ = false;    // in length
    int64_t sums_served = 0;
    Tensor last_sum;
    std::exception_ptr failure;
    bool is_abandoned = false;
  };

  // These want the lock held.
  int64_t seats() const;
  bool has_message() const;
  void hire();

  void compute();
  bool serve_one_round();
  void serve_sum(int64_t length);

  Pass pass_;
  std::mutex mutex_;
  std::condition_variable changed_;
  const Work* work_ = nullptr;
  Progress now_;
  bool is_closing_ = false;
  std::vector<std::jthread> threads_;  // last, so that they are joined first
};

}  // namespace wring
