#pragma once

#include <cstdint>
#include <vector>

#include "worker/train/parameters.h"
#include "worker/train/training_options.h"

namespace wring {

// For the step that follows `done` of a run's `total`.
double learning_rate_at(const ScheduleOptions& schedule, int64_t done, int64_t total);

// PyTorch's SGD, Adam and AdamW, after its clip_grad_norm_.
class Optimizer {
 public:
  // `buckets` must outlive the optimizer.
  Optimizer(const OptimizerOptions& options, std::vector<Bucket>& buckets);

  // Moves the values along their gradients times `gradient_scale`, and spoils the gradients. If
  // those are not finite it changes nothing, and returns false. `rows` are the parts of tables
  // that take part in this step alone.
  bool step(double learning_rate, double gradient_scale, std::vector<Bucket>& rows);

  // The steps taken, which Adam's correction of its averages depends on.
  int64_t steps() const { return steps_; }
  void set_steps(int64_t steps) { steps_ = steps; }

 private:
  void sgd_step(Bucket& bucket, double rate) const;
  void adam_step(Bucket& bucket, double rate) const;

  OptimizerOptions options_;
  std::vector<Bucket>& buckets_;
  int64_t steps_ = 0;
};

}  // namespace wring
