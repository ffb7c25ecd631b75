#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/worker.h"

namespace wring {

// What one original model gives on one data set, kept for the jobs that compare with it.
class SharedBaseline {
 public:
  // As Worker::evaluate, with margins, and with the same result.
  std::vector<Scores> compare(Worker& worker, Candidate original, const Candidate& compressed,
                              const Dataset* data, const std::vector<MetricOptions>& metrics);

 private:
  // By the name of the engine, if any. Absent if they are too large to keep.
  std::map<std::string, std::optional<Predictions>> outputs_;
  std::map<std::vector<std::string>, double> by_command_;
};

}  // namespace wring
