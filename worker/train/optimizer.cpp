#include "worker/train/optimizer.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/tensor/math.h"

namespace wring {
namespace {

double in_steps(double length, int64_t total) {
  return std::round(length < 1 ? length * static_cast<double>(total) : length);
}

// x * factor + y in one pass, in the place of whichever was moved in.
Tensor scale_and_add(Tensor x, double factor, Tensor y) {
  Tensor scalar = full({}, factor, DType::kFloat32, x.device());
  return map(MapOp::kMultiplyAdd, std::move(x), std::move(scalar), std::move(y));
}

// sum * decay + term, where an undefined sum is zero.
void accumulate(Tensor& sum, double decay, Tensor term) {
  if (!sum.defined()) sum = full(term.shape(), 0, DType::kFloat32, term.device());
  sum = scale_and_add(std::move(sum), decay, std::move(term));
}

Tensor in_units(const Bucket& bucket, Tensor direction) {
  if (!bucket.units.defined()) return direction;
  return std::move(direction) * bucket.units;
}

double gradient_norm(const std::vector<Bucket*>& buckets) {
  Tensor squares = Tensor::scalar(0.0);
  for (const Bucket* bucket : buckets) {
    const Tensor own = reduce(ReduceOp::kSum, map(MapOp::kSquare, bucket->gradient), {0});
    squares = std::move(squares) + cast(own, DType::kFloat64);
  }
  return std::sqrt(squares.item<double>());
}

}  // namespace

double learning_rate_at(const ScheduleOptions& schedule, int64_t done, int64_t total) {
  const auto step = static_cast<double>(done);
  const double warmup = in_steps(schedule.warmup, total);
  double factor = step < warmup ? (step + 1) / warmup : 1;
  if (schedule.kind == ScheduleKind::kCosine && step >= warmup) {
    const double progress = (step - warmup) / (static_cast<double>(total) - warmup);
    factor = (1 + std::cos(std::numbers::pi * progress)) / 2;
  }
  if (schedule.kind == ScheduleKind::kStep) {
    for (const double milestone : schedule.milestones) {
      if (step >= in_steps(milestone, total)) factor *= schedule.gamma;
    }
  }
  return schedule.learning_rate * factor;
}

Optimizer::Optimizer(const OptimizerOptions& options, std::vector<Bucket>& buckets)
    : options_(options), buckets_(buckets) {}

bool Optimizer::step(double learning_rate, double gradient_scale, std::vector<Bucket>& rows) {
  std::vector<Bucket*> all;
  for (std::vector<Bucket>* group : {&buckets_, &rows}) {
    for (Bucket& bucket : *group) all.push_back(&bucket);
  }
  const double norm = gradient_norm(all) * gradient_scale;
  if (!std::isfinite(norm)) return false;
  if (options_.clip_norm > 0) gradient_scale *= std::min(1.0, options_.clip_norm / (norm + 1e-6));

  ++steps_;
  for (Bucket* member : all) {
    Bucket& bucket = *member;
    if (gradient_scale != 1) bucket.gradient = std::move(bucket.gradient) * gradient_scale;
    if (bucket.decays && options_.weight_decay != 0 && options_.kind != OptimizerKind::kAdamW) {
      bucket.gradient =
          scale_and_add(bucket.values, options_.weight_decay, std::move(bucket.gradient));
    }
    const double rate = learning_rate * bucket.rate_multiplier;
    if (options_.kind == OptimizerKind::kSgd) {
      sgd_step(bucket, rate);
    } else {
      adam_step(bucket, rate);
    }
  }
  return true;
}

void Optimizer::sgd_step(Bucket& bucket, double rate) const {
  Tensor direction = bucket.gradient;
  if (options_.momentum != 0) {
    accumulate(bucket.first_moment, options_.momentum, bucket.gradient);
    direction = options_.nesterov
                    ? scale_and_add(bucket.first_moment, options_.momentum, bucket.gradient)
                    : bucket.first_moment;
  }
  bucket.values = scale_and_add(in_units(bucket, std::move(direction)), -rate, bucket.values);
}

void Optimizer::adam_step(Bucket& bucket, double rate) const {
  accumulate(bucket.first_moment, options_.beta1, bucket.gradient);
  accumulate(bucket.second_moment, options_.beta2, map(MapOp::kSquare, bucket.gradient));
  const auto to_unbiased_average = [&](double beta) {
    return (1 - beta) / (1 - std::pow(beta, static_cast<double>(steps_)));
  };
  const double root = std::sqrt(to_unbiased_average(options_.beta2));
  Tensor direction =
      bucket.first_moment / (map(MapOp::kSqrt, bucket.second_moment) + options_.epsilon / root);
  Tensor values = bucket.values;
  if (bucket.decays && options_.weight_decay != 0 && options_.kind == OptimizerKind::kAdamW) {
    values = values * (1 - rate * options_.weight_decay);
  }
  bucket.values =
      scale_and_add(in_units(bucket, std::move(direction)),
                    -rate * to_unbiased_average(options_.beta1) / root, std::move(values));
}

}  // namespace wring
