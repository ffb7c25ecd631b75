#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "core/runtime/training_node.h"
#include "worker/comm/communicator.h"

namespace wring {

class Team;

// A thread that computes, while the team's thread carries its reductions.
//
// They come in two streams, each in one order on every rank: those that the computation waits for,
// and sums that it only starts. Ranks that took different branches may interleave the two
// differently, so the ranks agree before each reduction which is ready on all of them.
class Exchange final : public StepReducer {
 public:
  // The computation spreads its work on the CPU over `threads` threads.
  Exchange(Team& team, int threads);
  ~Exchange() override;

  // A collective, for use inside Team::guard. Throws if `work` does on any rank.
  void run(const std::function<void()>& work);

  // The rest are for `work` to call.
  Tensor sum(Tensor values) override;
  Tensor max(Tensor values) override;
  int64_t local_samples() const override { return local_samples_; }
  void begin_node(const Tensor& marks) override { marks_ = marks; }
  Tensor unpadded(const Shape& shape) const override;

  void begin_pass(int64_t local_samples) { local_samples_ = local_samples; }

  // In place. The row-major `values` must be left alone until finish_sums() has returned.
  void start_sum(Tensor& values);
  void finish_sums();

 private:
  struct Request {
    Tensor* values;
    Reduction reduction;
  };
  using Requests = std::deque<Request>;

  Tensor reduce(const Tensor& values, Reduction reduction);
  void post(Requests& requests, Request request);
  void wait_for(const Requests& requests);

  void compute(int threads);
  bool serve_one_round();
  void serve(Requests& requests);

  Team& team_;
  int64_t local_samples_ = 0;
  Tensor marks_;

  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* work_ = nullptr;  // null once it has ended
  std::exception_ptr failure_;
  Requests urgent_;
  Requests started_;
  const Requests* awaited_ = nullptr;
  bool abandoned_ = false;  // another rank has failed
  bool closing_ = false;
  std::jthread thread_;  // last, so that it is joined first
};

}  // namespace wring
