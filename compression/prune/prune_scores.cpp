#include "compression/prune/prune_scores.h"

#include <algorithm>
#include <limits>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/random.h"
#include "core/graph/mask.h"
#include "core/runtime/simplify.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/class_axis.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "distill/pairing.h"
#include "worker/pass/padding.h"
#include "worker/train/label_loss.h"
#include "worker/train/trainer.h"
#include "worker/worker.h"

namespace wring {
namespace {

// Thrown on every rank, before the pass begins.
class NoGradient : public InputError {
 public:
  using InputError::InputError;
};

class WholeBatch : public MicroBatch {
 public:
  int64_t number() const override { return 0; }
  Tensor sum_over_batch(const Tensor& values) override { return values; }
  void begin_node(const Tensor& /*marks*/) override {}
  Tensor unpadded(const Shape& /*shape*/) const override { return {}; }
};

// A model agrees with itself, so a loss against its own outputs has no slope. This one weighs the
// outputs by random signs, and its squared slope is on average how much they would change.
Tensor probe(const Comparison& comparison, const Tensor& output, const Tensor& valid,
             uint64_t seed) {
  const Tensor values = cast(output, DType::kFloat32);
  Tensor weights = map(MapOp::kSign, random_uniform(values.shape(), seed, values.device()) + -0.5);
  if (comparison.loss->reads_logits) {
    const int64_t axis = comparison.options.class_axis.value_or(usual_class_axis(values.shape()));
    const Tensor shares = softmax(detach(values), axis);
    weights = weights * map(MapOp::kSqrt, shares);
    weights = weights - shares * reduce(ReduceOp::kSum, weights, {axis});
  } else if (comparison.options.relative) {
    const Tensor energy = sum_of_squares(detach(values));
    weights = weights / map(MapOp::kSqrt, energy + 1e-30);
  }
  if (valid.defined()) weights = weights * cast(valid, DType::kFloat32);
  return reduce(ReduceOp::kSum, values * weights, all_axes(values), false);
}

class TaylorPass {
 public:
  TaylorPass(const Model& model, const TaylorGates& gates, bool with_labels, uint64_t seed,
             Device& device)
      : gates_(gates), problem_(gates.problem()), padding_(model), seed_(seed), device_(device) {
    if (with_labels) {
      add_label_loss(problem_, LabelLossOptions{}, 1);
    } else {
      outputs_ = pair_tensors(problem_, model, {});
      for (const Comparison& output : outputs_) problem_.tensors.push_back(output.student.front());
    }
    executor_.emplace(problem_, device, alone_);
  }

  // By gate.
  NamedTensors slopes(const Batch& batch) const {
    const std::vector<Parameter>& gates = executor_->parameters();
    Tensors leaves;
    for (const Parameter& gate : gates) leaves.push_back(gates_.leaf(gate, batch.rows, device_));
    NamedTensors gradients;
    const Tensor whole = loss(executor_->run(batch.inputs, padding_.trace(batch), leaves), batch);
    backward(whole, leaves, [&](size_t leaf, Tensor gradient) {
      if (gradient.defined()) gradients[gates[leaf].name] = std::move(gradient);
    });
    return gradients;
  }

 private:
  Tensor loss(const MarkedTensors& tensors, const Batch& batch) const {
    if (outputs_.empty()) return loss_terms(problem_, loss_inputs(tensors, batch)).front().total;
    Tensor whole = Tensor::scalar(0.0F);
    uint64_t seed = random_bits(seed_, batch.index);
    for (const Comparison& output : outputs_) {
      const auto& [values, marks] = tensors.at(output.student.front());
      seed = random_bits(seed, 0);
      whole = whole + probe(output, values, valid_elements(marks), seed);
    }
    return whole;
  }

  const TaylorGates& gates_;
  TrainingProblem problem_;
  PaddingFinder padding_;
  std::vector<Comparison> outputs_;  // empty with labels
  uint64_t seed_;
  Device& device_;
  WholeBatch alone_;
  std::optional<TrainingExecutor> executor_;
};

// Tries the first batch. Labels may be for a metric that no loss matches, such as a detector's
// boxes.
std::unique_ptr<TaylorPass> start_taylor(const Model& model, const TaylorGates& gates,
                                         bool use_labels, const Batch& first,
                                         const StepContext& context) {
  const auto attempt = [&](bool with_labels) {
    auto pass = std::make_unique<TaylorPass>(model, gates, with_labels, context.seed,
                                             context.worker.device());
    gates.require_slopes(pass->slopes(first));
    return pass;
  };
  if (!use_labels || !first.labels.contains("labels")) return attempt(false);
  // A loss on one output would rate all that serves the others as worthless.
  if (model.graph.outputs.size() > 1) return attempt(false);
  try {
    return attempt(true);
  } catch (const InputError& error) {
    log_debug(error.what());
  }
  auto pass = attempt(false);
  log_warning("no loss fits the calibration labels, so `taylor` goes by the model's outputs");
  return pass;
}

Tensors taylor_scores(Model model, const ChannelGroups& groups, bool use_labels,
                      const StepContext& context) {
  const Dataset& data = *context.calibration;
  widen_to_float32(model);
  const Batch first = data.read(0);
  std::optional<TaylorGates> gates;
  std::unique_ptr<TaylorPass> pass;
  try {
    gates.emplace(model, groups);
    pass = start_taylor(model, *gates, use_labels, first, context);
  } catch (const InputError& error) {
    throw NoGradient(error.what());
  }

  std::vector<Shape> shapes;
  shapes.reserve(groups.groups.size());
  for (const Group& group : groups.groups) shapes.push_back({group.units});
  const auto process = [&](const Batch& batch, const Worker::AddTerm& add) {
    try {
      const Tensors squares = gates->squared_slopes(pass->slopes(batch), batch.rows);
      for (size_t group = 0; group < squares.size(); ++group) add(group, squares[group]);
    } catch (const LabelError& error) {
      throw InputError(
          "{}: this label is not one that the model can predict; correct it, or set "
          "`use_labels: false`",
          data.locate_label(batch.first_sample + error.row()));
    }
  };
  return context.worker.sum("scoring channels", data, shapes, DType::kFloat64, process);
}

UnitScores score_units(const Model& model, const ChannelGroups& groups, Criterion criterion,
                       bool use_labels, const StepContext& context) {
  const auto score_weights = [&](int64_t task, Worker& /*alone*/) {
    const Group& group = groups.groups[task];
    return Tensors{Tensor::of(group.is_prunable()
                                  ? weight_scores(model.graph.constants, group, criterion)
                                  : std::vector<double>(group.units))};
  };
  UnitScores scores;
  if (criterion == Criterion::kTaylor) {
    for (const Tensor& own : taylor_scores(model, groups, use_labels, context)) {
      scores.push_back(own.to_vector<double>());
    }
  } else {
    for (const Tensors& own :
         context.worker.map("scoring channels", std::ssize(groups.groups), score_weights)) {
      scores.push_back(own.front().to_vector<double>());
    }
  }

  const NamedTensors masks = find_masks(model);
  for (size_t group = 0; group < scores.size(); ++group) {
    const std::vector<bool> masked = masked_units(masks, groups.groups[group]);
    if (std::ranges::count(masked, true) == 0) continue;
    for (size_t unit = 0; unit < masked.size(); ++unit) {
      double& score = scores[group][unit];
      score = masked[unit] ? 0 : std::max(score, std::numeric_limits<double>::min());
    }
  }
  return scores;
}

}  // namespace

Criterion choose_criterion(const PruneSettings& settings, bool has_data) {
  return settings.criterion.value_or(has_data ? Criterion::kTaylor : Criterion::kL2);
}

ScoredUnits score_for_pruning(const Model& model, const ChannelGroups& groups,
                              const PruneSettings& settings, const StepContext& context) {
  ChannelGroups open = groups;
  const std::vector<std::string> exclusions = find_exclusions(model, groups, settings.selection);
  for (size_t at = 0; at < exclusions.size(); ++at) open.groups[at].whole_because = exclusions[at];
  const auto by = [&](Criterion criterion) {
    return ScoredUnits{criterion,
                       score_units(model, open, criterion, settings.use_labels, context)};
  };
  try {
    return by(choose_criterion(settings, context.calibration != nullptr));
  } catch (const NoGradient& error) {
    if (settings.criterion) {
      throw InputError("{}: `criterion: taylor` needs gradients: {}; choose another criterion",
                       settings.where, error.what());
    }
    log_warning(fmt::format("{}: scoring by the weights alone, for want of gradients: {}",
                            settings.where, error.what()));
    return by(choose_criterion(settings, false));
  }
}

}  // namespace wring
