#pragma once

#include "worker/schedule.h"

namespace wring {

// Gives batch b to rank b mod size. Rank 0 shows each pass's progress on standard error: a bar on a
// terminal, and otherwise a line now and then.
class RoundRobinScheduler : public Scheduler {
 public:
  RoundRobinScheduler(int rank, int ranks) : rank_(rank), ranks_(ranks) {}

  std::unique_ptr<BatchSource> deal(const std::string& activity, int64_t batches,
                                    int64_t samples) override;
  std::unique_ptr<BatchSource> deal_tasks(const std::string& activity, int64_t tasks) override;

 private:
  int rank_;
  int ranks_;
};

}  // namespace wring
