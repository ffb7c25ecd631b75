#pragma once

#include <functional>
#include <string>

#include "core/data/dataset.h"

namespace wring {

class Scheduler;
class Team;

// How one rank goes through its share of a data set.
struct Pass {
  Team& team;
  Scheduler& scheduler;
  Device& device;
  int threads;

  // A collective, for use inside Team::guard. Calls `process` for each of this rank's batches, with
  // a number below `threads` that no concurrent call has, and returns when every rank has finished.
  // If a batch fails on any rank, all stop after the batches that they have begun.
  void run(const std::string& activity, const Dataset& data,
           const std::function<void(int thread, const Batch& batch)>& process) const;

  // The same for each of this rank's share of `count` tasks.
  void run_tasks(const std::string& activity, int64_t count,
                 const std::function<void(int64_t task)>& process) const;
};

}  // namespace wring
