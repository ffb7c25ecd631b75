#pragma once

#include <cstdint>
#include <vector>

#include "worker/pass/pass.h"
#include "worker/train/parameters.h"
#include "worker/train/training_options.h"

namespace wring {

// For the step that follows `done` of a run's `total`.
double learning_rate_at(const ScheduleOptions& schedule, int64_t done, int64_t total);

// PyTorch's SGD, Adam and AdamW, after its clip_grad_norm_.
class Optimizer {
 public:
  // `shards`, and what `pass` refers to, must outlive the optimizer.
  Optimizer(const OptimizerOptions& options, std::vector<Shard>& shards, const Pass& pass);

  // A collective. Moves the values along their gradients times `gradient_scale`, and drops the
  // gradients. If those are not finite it changes nothing, and returns false. `rows` are the parts
  // of tables that take part in this step alone, and every rank has them whole.
  bool step(double learning_rate, double gradient_scale, std::vector<Shard>& rows);

  // The steps taken, which Adam's correction of its averages depends on.
  int64_t steps() const { return steps_; }
  void set_steps(int64_t steps) { steps_ = steps; }

 private:
  double gradient_norm(const std::vector<Shard>& rows) const;
  void update(Shard& shard, double learning_rate, double gradient_scale) const;
  void sgd_step(Shard& shard, double rate) const;
  void adam_step(Shard& shard, double rate) const;

  OptimizerOptions options_;
  std::vector<Shard>& shards_;
  Pass pass_;
  int64_t steps_ = 0;
};

}  // namespace wring
