#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace wring {

// One rank's part in one pass over a data set.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // The number of the next batch for this rank, or nothing when it has no more. Across the ranks,
  // each batch comes out once. Any thread may call it.
  virtual std::optional<int64_t> next() = 0;

  // Called now and then, on the team's thread, with the samples that all ranks have finished.
  virtual void show_progress(int64_t samples_done) = 0;
};

// Decides which rank takes which batch. The coordinator implements it.
class Scheduler {
 public:
  virtual ~Scheduler() = default;

  // Every rank calls this at the start of a pass. `activity` labels it: "calibrating".
  virtual std::unique_ptr<BatchSource> deal(const std::string& activity, int64_t batches,
                                            int64_t samples) = 0;
  // The same for independent tasks, each of which counts as a batch of one sample.
  virtual std::unique_ptr<BatchSource> deal_tasks(const std::string& activity, int64_t tasks) = 0;
};

}  // namespace wring
