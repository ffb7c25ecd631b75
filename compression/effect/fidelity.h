#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/runtime/executor.h"
#include "quant/effect/judged.h"
#include "worker/pass/padding.h"
#include "worker/worker.h"

namespace wring {

// How far a model's judged tensors are from the float model's.
struct Departure {
  std::vector<double> noises;    // of each: its squared error over its energy
  std::vector<double> energies;  // of each, for one sample; see judged_energy()

  double noise() const;  // the greatest
};

// What a judged tensor's squared error is set against, in a batch of `samples`. It is the sum of
// squares, but for one that decides a shape.
double judged_energy(const JudgedTensor& judged, const Tensor& values, int64_t samples);

// `x` as float32, with zeros for padding, and where `reference` is not finite or is a mask's value.
Tensor judged_values(const Tensor& x, const Tensor& reference, const Tensor& valid);

// Compares quantized models with the float one that they were made from, on some samples.
class Fidelity {
 public:
  // `judged` must not be empty. `floats` must outlive this object.
  Fidelity(const Model& floats, std::vector<JudgedTensor> judged, std::unique_ptr<Dataset> samples);

  int64_t sample_count() const { return samples_->sample_count(); }
  const std::vector<JudgedTensor>& judged() const { return judged_; }

  // A collective of `worker`, which may be a task's. Threads may call it at once.
  Departure measure(const Model& candidate, Worker& worker) const;

 private:
  std::vector<CountedTensor> reference_for(const Batch& batch, Device& device) const;

  const Model& floats_;
  std::vector<JudgedTensor> judged_;
  std::unique_ptr<Dataset> samples_;
  PaddingFinder padding_;

  // What this rank has run the float model on, up to a limit.
  mutable std::mutex mutex_;
  mutable std::optional<Executor> reference_;
  mutable std::map<int64_t, std::vector<CountedTensor>> kept_;
  mutable int64_t kept_bytes_ = 0;
};

}  // namespace wring
