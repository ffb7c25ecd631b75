#pragma once

#include <cstddef>
#include <functional>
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
  // What `work` gives, which depends on nothing but that data, `model`, and what `request` spells.
  Tensors measure(Worker& worker, const Model& model, const std::string& request,
                  const std::function<Tensors()>& work);

  // That were really made; and the time in those functions, whether or not they made one.
  int64_t passes() const { return std::ssize(by_fingerprint_) + std::ssize(measurements_); }
  double seconds() const { return seconds_; }

 private:
  std::map<size_t, StatsByTensor> by_fingerprint_;
  std::map<std::pair<size_t, std::string>, Tensors> measurements_;
  double seconds_ = 0;
};

}  // namespace wring
