#pragma once

#include <cstddef>
#include <map>

#include "quant/observations.h"

namespace wring {

class Dataset;
class Worker;

// The passes over one calibration data set, kept for the jobs that would repeat them. Each job gets
// the very statistics that its own pass would give.
class SharedStatistics {
 public:
  // As Worker::collect. `data` must deliver the same batches at every call.
  StatsByTensor collect(Worker& worker, const Model& model, const Dataset& data,
                        std::vector<StatsRequest> requests);

  // That were really made; and the time in collect(), whether or not it made one.
  int64_t passes() const { return std::ssize(by_fingerprint_); }
  double seconds() const { return seconds_; }

 private:
  std::map<size_t, StatsByTensor> by_fingerprint_;
  double seconds_ = 0;
};

}  // namespace wring
