#include "distill/losses.h"

#include <algorithm>
#include <limits>

#include "core/base/error.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/class_axis.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// The logit of a class that is ruled out. Unlike minus infinity, it gives zero when multiplied by
// its probability.
constexpr float kImpossible = -1e30F;

Tensor sum(const Tensor& x) { return reduce(ReduceOp::kSum, x, all_axes(x), false); }

Tensor keep(const Tensor& valid, Tensor x, float otherwise = 0) {
  if (!valid.defined()) return x;
  return map(MapOp::kSelect, valid, std::move(x), Tensor::scalar(otherwise));
}

std::string unequal_shapes(const Operands& operands, const DistillationOptions& /*options*/) {
  return operands.student[0].shape() == operands.teacher[0].shape() ? ""
                                                                    : "name tensors of one shape";
}

LossSum l2(const Operands& operands, const DistillationOptions& options) {
  const Tensor& teacher = operands.teacher[0];
  const Tensor valid = operands.valid(teacher.shape());
  // Padding may hold anything, so it goes before the square can spread it to the gradient.
  LossSum loss = sum_valid(map(MapOp::kSquare, keep(valid, operands.student[0] - teacher)), valid);
  if (options.relative) loss.count = sum(map(MapOp::kSquare, keep(valid, teacher))).item<double>();
  return loss;
}

int64_t class_axis(const Tensor& scores, const DistillationOptions& options) {
  return options.class_axis.value_or(usual_class_axis(scores.shape()));
}

std::string misfit_scores(const Operands& operands, const DistillationOptions& options) {
  if (std::string remedy = unequal_shapes(operands, options); !remedy.empty()) return remedy;
  const Tensor& scores = operands.student[0];
  const int64_t axis = class_axis(scores, options);
  if (axis >= -scores.rank() && axis < scores.rank() && scores.dim(axis) > 1) return "";
  return fmt::format("axis {} must hold two or more classes, so set `class_axis` or use l2", axis);
}

// Both models' logits over their temperatures.
struct Logits {
  Tensor student;
  Tensor teacher;
  int64_t axis;
  Tensor valid;  // of size 1 along the axis
};

Logits soften(const Operands& operands, const DistillationOptions& options) {
  const Tensor& scores = operands.student[0];
  const int64_t axis = normalize_axis(class_axis(scores, options), scores.rank());
  Shape positions = scores.shape();
  positions[axis] = 1;
  const Tensor valid = operands.valid(positions);
  // The classes may themselves be positions, as where an answer starts is.
  const Tensor possible = scores.rank() == 2 ? operands.valid(scores.shape()) : Tensor();
  const auto scale = [&](const Tensor& logits, double temperature) {
    return map(MapOp::kClamp, keep(valid, keep(possible, logits, kImpossible)) * (1 / temperature),
               MapScalars{kImpossible, std::numeric_limits<double>::infinity()});
  };
  return {scale(operands.student[0], options.temperature),
          scale(operands.teacher[0], options.teacher_temperature), axis, valid};
}

Tensor log_sum_exp(const Tensor& x, int64_t axis) {
  const Tensor greatest = reduce(ReduceOp::kMax, detach(x), {axis});
  return map(MapOp::kLog, reduce(ReduceOp::kSum, map(MapOp::kExp, x - greatest), {axis})) +
         greatest;
}

LossSum soft_label(const Operands& operands, const DistillationOptions& options) {
  const auto [student, teacher, axis, valid] = soften(operands, options);
  const Tensor surprise = log_sum_exp(student, axis) - student;
  return sum_valid(reduce(ReduceOp::kSum, softmax(teacher, axis) * surprise, {axis}), valid);
}

// Log-probabilities: of one class, of all the others together, and of each of those among them.
struct Decoupled {
  Tensor target;
  Tensor rest;
  Tensor others;
};

Decoupled decouple(const Tensor& logits, const Tensor& is_other, int64_t axis) {
  const Tensor others = keep(is_other, logits, kImpossible);
  const Tensor target = reduce(ReduceOp::kSum, keep(map(MapOp::kNot, is_other), logits), {axis});
  const Tensor all = log_sum_exp(logits, axis);
  const Tensor rest = log_sum_exp(others, axis);
  return {target - all, rest - all, others - rest};
}

// The summands of the Kullback-Leibler divergence, from log-probabilities.
Tensor divergence(const Tensor& teacher, const Tensor& student) {
  return map(MapOp::kExp, teacher) * (teacher - student);
}

// Decoupled knowledge distillation (Zhao et al., 2022), around the teacher's best class.
LossSum dkd(const Operands& operands, const DistillationOptions& options) {
  const auto [student_logits, teacher_logits, axis, valid] = soften(operands, options);
  const int64_t classes = teacher_logits.dim(axis);
  const Tensor is_other =
      map(MapOp::kNot,
          map(MapOp::kEqual, reduce(ReduceOp::kArgMax, teacher_logits, {axis}),
              along_axis(iota(classes, teacher_logits.device()), axis, teacher_logits.rank())));
  const Decoupled student = decouple(student_logits, is_other, axis);
  const Decoupled teacher = decouple(teacher_logits, is_other, axis);
  const Tensor binary =
      divergence(teacher.target, student.target) + divergence(teacher.rest, student.rest);
  const Tensor among_others =
      reduce(ReduceOp::kSum, keep(is_other, divergence(teacher.others, student.others)), {axis});
  const Tensor mixed = binary * (options.alpha / 2) +
                       among_others * (options.beta / static_cast<double>(classes - 1));
  return sum_valid(mixed * (options.temperature * options.teacher_temperature), valid);
}

std::string misfit_flows(const Operands& operands, const DistillationOptions& /*options*/) {
  for (const Tensors* pair : {&operands.student, &operands.teacher}) {
    Shape first = pair->at(0).shape();
    Shape second = pair->at(1).shape();
    if (first.size() < 3 || second.size() < 3) return "name [batch, channels, ...] feature maps";
    first[1] = second[1];
    if (first != second) return "each model's two tensors must have the same spatial size";
  }
  for (const size_t operand : {0, 1}) {
    const auto leading = [&](const Tensors& pair) {
      return std::span(pair[operand].shape()).first(2);
    };
    if (!std::ranges::equal(leading(operands.student), leading(operands.teacher))) {
      return "the two models' tensors must have the same numbers of channels";
    }
  }
  return "";
}

// [samples, first's channels, second's channels], and [samples, 1, 1] for whether a sample counts.
std::pair<Tensor, Tensor> flow_matrix(const Tensors& pair, const FindValid& find_valid) {
  Shape positions = pair[0].shape();
  positions[1] = 1;
  const Tensor valid = find_valid(positions);
  const auto flatten = [](const Tensor& x) { return reshape(x, {x.dim(0), x.dim(1), -1}); };
  const Tensor first = flatten(keep(valid, pair[0]));
  const Tensor products = matmul(first, swap_axes(flatten(keep(valid, pair[1])), 1, 2));
  if (!valid.defined()) return {products * (1 / static_cast<double>(first.dim(2))), {}};
  const Tensor area =
      reduce(ReduceOp::kSum, flatten(cast(broadcast_to(valid, positions), DType::kFloat32)), {2});
  return {products / map(MapOp::kMax, area, Tensor::scalar(1.0F)), cast(area, DType::kBool)};
}

// The flow of solution procedure (Yim et al., 2017).
LossSum fsp(const Operands& operands, const DistillationOptions& /*options*/) {
  const auto [student, valid] = flow_matrix(operands.student, operands.valid);
  const Tensor teacher = flow_matrix(operands.teacher, operands.valid).first;
  return sum_valid(map(MapOp::kSquare, student - teacher), valid);
}

const std::vector<DistillationLoss>& registry() {
  static const std::vector<DistillationLoss> kLosses{
      {"soft_label",
       soft_label,
       misfit_scores,
       1,
       true,
       {"temperature", "teacher_temperature", "class_axis"}},
      {"l2", l2, unequal_shapes, 1, false, {"relative"}},
      {"fsp", fsp, misfit_flows, 2, false, {}},
      {"dkd",
       dkd,
       misfit_scores,
       1,
       true,
       {"temperature", "teacher_temperature", "class_axis", "alpha", "beta"}},
  };
  return kLosses;
}

}  // namespace

LossSum sum_valid(const Tensor& values, const Tensor& valid) {
  if (!valid.defined()) return {sum(values), static_cast<double>(values.size())};
  const auto repeats = values.size() / valid.size();
  return {sum(keep(valid, values)),
          static_cast<double>(sum(cast(valid, DType::kInt64)).item<int64_t>() * repeats)};
}

std::vector<std::string> distillation_loss_names() {
  std::vector<std::string> names;
  for (const DistillationLoss& loss : registry()) names.push_back(loss.name);
  return names;
}

const DistillationLoss& find_distillation_loss(std::string_view name) {
  const auto found = std::ranges::find(registry(), name, &DistillationLoss::name);
  if (found == registry().end()) throw Error("there is no distillation loss '{}'", name);
  return *found;
}

}  // namespace wring
