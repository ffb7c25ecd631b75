#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace wring {

// What a pass goes through. Each of a set of independent tasks counts as a batch of one sample.
struct Workload {
  std::string activity;  // "calibrating"
  int64_t batches = 0;
  int64_t samples = 0;
  bool is_tasks = false;
  // If not 0, it is a whole sweep over that many layers, and `samples` are just shares of the work.
  int64_t layers = 0;
};

// Called now and then, on the team's thread, with the samples that all ranks have finished.
using ShowProgress = std::function<void(int64_t samples_done)>;

// Called at the start of a pass. A checkpoint may hold some of its samples already.
using AnnouncePass = std::function<ShowProgress(const Workload&, int64_t samples_done)>;

}  // namespace wring
