#pragma once

#include <mutex>
#include <optional>

#include "core/runtime/executor.h"
#include "worker/pass/padding.h"
#include "worker/worker.h"

namespace wring {

// A candidate that gives its outputs by name, on the host. Threads may share it. What the candidate
// refers to must outlive it.
class Predictor {
 public:
  Predictor(const Candidate& candidate, Device& device, WeightCopies copies);

  MarkedTensors operator()(const Batch& batch) const;

 private:
  const Executor& executor() const;

  Candidate candidate_;
  Device& device_;
  WeightCopies copies_;
  PaddingFinder padding_;
  bool has_loops_ = false;
  mutable std::mutex mutex_;
  mutable std::optional<Executor> executor_;
};

// An engine's outputs, with the marks of those in `like` that have their names and shapes.
MarkedTensors run_marked(const Engine& engine, const Batch& batch, const MarkedTensors& like);

}  // namespace wring
