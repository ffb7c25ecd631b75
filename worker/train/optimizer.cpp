#include "worker/train/optimizer.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/graph/mask.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "worker/comm/team.h"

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

Tensor in_units(const Shard& shard, Tensor direction) {
  if (!shard.units.defined()) return direction;
  return std::move(direction) * shard.units;
}

// For each of its runs, which are the same whichever ranks have them.
Tensor squares_by_run(const Tensor& gradient) {
  const Tensor squares = map(MapOp::kSquare, gradient);
  const int64_t runs = squares.size() / kElementsOfRun;
  const int64_t rest = squares.size() % kElementsOfRun;
  const auto sums = [&](int64_t first, int64_t rows, int64_t length) {
    const Tensor part = slice(squares, 0, rows * length > 0 ? first : 0, rows * length);
    return reduce(ReduceOp::kSum, reshape(part, {rows, length}), {1}, false);
  };
  return concatenate({sums(0, runs, kElementsOfRun), sums(runs * kElementsOfRun, 1, rest)}, 0);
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

Optimizer::Optimizer(const OptimizerOptions& options, std::vector<Shard>& shards, const Pass& pass)
    : options_(options), shards_(shards), pass_(pass) {}

double Optimizer::gradient_norm(const std::vector<Shard>& rows) const {
  Tensors squares(shards_.size());
  {
    const WorkTrace::Span span(pass_.team.trace(), WorkTrace::Kind::kBatches, 1, "updating shards");
    side_by_side(pass_.threads, std::ssize(shards_), [&](int64_t at) {
      Shard& shard = shards_[at];
      if (shard.keep.defined()) shard.gradient = masked(shard.gradient, shard.keep);
      squares[at] = squares_by_run(shard.gradient);
    });
  }
  for (const Shard& table : rows) {
    if (pass_.team.is_coordinator()) squares.push_back(squares_by_run(table.gradient));
  }
  ExactSum total;
  if (!squares.empty()) {
    for (const float term : concatenate(squares, 0).to_vector<float>()) total.add(term);
  }
  sum_over_ranks(pass_.team, {&total, 1});
  return std::sqrt(total.value());
}

bool Optimizer::step(double learning_rate, double gradient_scale, std::vector<Shard>& rows) {
  const double norm = gradient_norm(rows) * gradient_scale;
  if (!std::isfinite(norm)) return false;
  if (options_.clip_norm > 0) gradient_scale *= std::min(1.0, options_.clip_norm / (norm + 1e-6));

  ++steps_;
  for (Shard& table : rows) update(table, learning_rate, gradient_scale);
  const WorkTrace::Span span(pass_.team.trace(), WorkTrace::Kind::kBatches, 1, "updating shards");
  side_by_side(pass_.threads, std::ssize(shards_),
               [&](int64_t at) { update(shards_[at], learning_rate, gradient_scale); });
  return true;
}

void Optimizer::update(Shard& shard, double learning_rate, double gradient_scale) const {
  shard.earlier_values = shard.values;
  // Adding zero takes the sign off any zero, which depends on how the ranks shared the sum.
  shard.gradient = map(MapOp::kAffine, std::move(shard.gradient), {gradient_scale, 0});
  if (shard.decays && options_.weight_decay != 0 && options_.kind != OptimizerKind::kAdamW) {
    shard.gradient = scale_and_add(shard.values, options_.weight_decay, std::move(shard.gradient));
  }
  const double rate = learning_rate * shard.rate_multiplier;
  options_.kind == OptimizerKind::kSgd ? sgd_step(shard, rate) : adam_step(shard, rate);
  shard.gradient = {};
  if (shard.keep.defined())
    shard.values = masked(shard.values, shard.keep);  // momentum outlasts it
}

void Optimizer::sgd_step(Shard& shard, double rate) const {
  Tensor direction = shard.gradient;
  if (options_.momentum != 0) {
    accumulate(shard.first_moment, options_.momentum, shard.gradient);
    direction = options_.nesterov
                    ? scale_and_add(shard.first_moment, options_.momentum, shard.gradient)
                    : shard.first_moment;
  }
  shard.values = scale_and_add(in_units(shard, std::move(direction)), -rate, shard.values);
}

void Optimizer::adam_step(Shard& shard, double rate) const {
  accumulate(shard.first_moment, options_.beta1, shard.gradient);
  accumulate(shard.second_moment, options_.beta2, map(MapOp::kSquare, shard.gradient));
  const auto to_unbiased_average = [&](double beta) {
    return (1 - beta) / (1 - std::pow(beta, static_cast<double>(steps_)));
  };
  const double root = std::sqrt(to_unbiased_average(options_.beta2));
  Tensor direction =
      shard.first_moment / (map(MapOp::kSqrt, shard.second_moment) + options_.epsilon / root);
  Tensor values = shard.values;
  if (shard.decays && options_.weight_decay != 0 && options_.kind == OptimizerKind::kAdamW) {
    values = values * (1 - rate * options_.weight_decay);
  }
  shard.values =
      scale_and_add(in_units(shard, std::move(direction)),
                    -rate * to_unbiased_average(options_.beta1) / root, std::move(values));
}

}  // namespace wring
