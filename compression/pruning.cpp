#include "compression/pruning.h"

#include <algorithm>
#include <limits>
#include <set>

#include "compression/layer_moments.h"
#include "core/base/log.h"
#include "core/base/random.h"
#include "core/graph/mask.h"
#include "core/runtime/cost.h"
#include "core/runtime/simplify.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "distill/pairing.h"
#include "prune/repair.h"
#include "worker/label_loss.h"
#include "worker/padding.h"
#include "worker/trainer.h"
#include "worker/worker.h"

namespace wring {
namespace {

class NoOtherRanks : public StepReducer {
 public:
  Tensor sum(Tensor values) override { return values; }
  Tensor max(Tensor values) override { return values; }
  int64_t local_samples() const override { return 1; }
  Tensor unpadded(const std::string& /*tensor*/, const Shape& /*shape*/) const override {
    return {};
  }
};

// A model agrees with itself, so a loss against its own outputs has no slope. This one weighs the
// outputs by random signs, and its squared slope is on average how much they would change.
Tensor probe(const Comparison& comparison, const Tensor& output, const Tensor& valid,
             uint64_t seed) {
  const Tensor values = cast(output, DType::kFloat32);
  Tensor weights = map(MapOp::kSign, random_uniform(values.shape(), seed, values.device()) + -0.5);
  if (comparison.loss->reads_logits) {
    const int64_t axis = comparison.options.class_axis.value_or(values.rank() == 4 ? 1 : -1);
    const Tensor shares = softmax(detach(values), axis);
    weights = weights * map(MapOp::kSqrt, shares);
    weights = weights - shares * reduce(ReduceOp::kSum, weights, {axis});
  } else if (comparison.options.relative) {
    const Tensor energy =
        reduce(ReduceOp::kSum, map(MapOp::kSquare, detach(values)), all_axes(values));
    weights = weights / map(MapOp::kSqrt, energy + 1e-30);
  }
  if (valid.defined()) weights = weights * cast(valid, DType::kFloat32);
  return reduce(ReduceOp::kSum, values * weights, all_axes(values), false);
}

class TaylorPass {
 public:
  TaylorPass(const Model& model, const TaylorGates& gates, bool with_labels, uint64_t seed,
             Device& device)
      : gates_(gates), problem_(gates.problem()), seed_(seed), device_(device) {
    if (with_labels) {
      add_label_loss(problem_, {}, 1);
    } else {
      outputs_ = pair_tensors(problem_, model, {});
      for (const Comparison& output : outputs_) problem_.tensors.push_back(output.student.front());
    }
    executor_.emplace(problem_, device, alone_);
  }

  // For each group.
  Tensors squared_slopes(const Batch& batch) const {
    const std::vector<Parameter>& gates = executor_->parameters();
    Tensors leaves;
    for (const Parameter& gate : gates) leaves.push_back(gates_.leaf(gate, batch.rows, device_));
    NamedTensors gradients;
    const Tensor whole = loss(executor_->run(batch.inputs, leaves), batch);
    backward(whole, leaves, [&](size_t leaf, Tensor gradient) {
      if (gradient.defined()) gradients[gates[leaf].name] = std::move(gradient);
    });
    return gates_.squared_slopes(gradients, batch.rows);
  }

 private:
  Tensor loss(const NamedTensors& tensors, const Batch& batch) const {
    if (outputs_.empty())
      return loss_terms(problem_, loss_inputs(problem_, tensors, batch)).front().total;
    const Padding padding(batch);
    Tensor whole = Tensor::scalar(0.0F);
    uint64_t seed = random_bits(seed_, batch.index);
    for (const Comparison& output : outputs_) {
      const std::string& name = output.student.front();
      const Tensor& values = tensors.at(name);
      seed = random_bits(seed, 0);
      whole = whole + probe(output, values,
                            padding.valid(values.shape(), axis_hints(problem_.model, name)), seed);
    }
    return whole;
  }

  const TaylorGates& gates_;
  TrainingProblem problem_;
  std::vector<Comparison> outputs_;  // empty with labels
  uint64_t seed_;
  Device& device_;
  NoOtherRanks alone_;
  std::optional<TrainingExecutor> executor_;
};

// Tries the first batch. Labels may be for a metric that no loss matches, such as a detector's
// boxes.
std::unique_ptr<TaylorPass> start_taylor(const Model& model, const TaylorGates& gates,
                                         const ScoreOptions& options, const Batch& first,
                                         Device& device) {
  const auto attempt = [&](bool with_labels) {
    auto pass = std::make_unique<TaylorPass>(model, gates, with_labels, options.seed, device);
    pass->squared_slopes(first);
    return pass;
  };
  if (!options.use_labels || !first.labels.contains("labels")) return attempt(false);
  try {
    return attempt(true);
  } catch (const InputError& error) {
    log_debug(error.what());
  }
  auto pass = attempt(false);
  log_warning("no loss fits the calibration labels, so `taylor` goes by the model's outputs");
  return pass;
}

Tensors taylor_scores(Model model, const ChannelGroups& groups, const ScoreOptions& options,
                      const Dataset& data, Worker& worker) {
  widen_to_float32(model);
  const Batch first = data.read(0);
  std::optional<TaylorGates> gates;
  std::unique_ptr<TaylorPass> pass;
  try {
    gates.emplace(model, groups);
    pass = start_taylor(model, *gates, options, first, worker.device());
  } catch (const InputError& error) {
    throw NoGradient(error.what());
  }

  std::vector<Shape> shapes;
  for (const Group& group : groups.groups) shapes.push_back({group.units});
  const auto process = [&](const Batch& batch, const Worker::AddTerm& add) {
    try {
      const Tensors squares = pass->squared_slopes(batch);
      for (size_t group = 0; group < squares.size(); ++group) add(group, squares[group]);
    } catch (const LabelError& error) {
      throw InputError(
          "{}: this label is not one that the model can predict; correct it, or set "
          "`use_labels: false`",
          data.locate_label(batch.first_sample + error.row()));
    }
  };
  return worker.sum("scoring channels", data, shapes, DType::kFloat64, process);
}

NamedTensors stand_in_inputs(const Model& model) {
  NamedTensors inputs;
  for (const InputSpec& input : input_specs(model)) {
    Shape shape = input.shape.value_or(Shape());
    if (!shape.empty() && shape.front() < 0) shape.front() = 1;
    std::ranges::replace(shape, -1, kAssumedSize);
    inputs[input.name] = full(shape, 1, input.dtype);
  }
  return inputs;
}

using Stage = std::vector<LayerFit>;

struct RepairPlan {
  std::vector<RepairedLayer> layers;
  std::vector<Stage> stages;
};

// Runs of about equal length, or shorter ones to fit the memory.
std::vector<Stage> split_into_stages(Stage fits, const RepairOptions& options) {
  std::vector<Stage> stages;
  int64_t bytes = 0;
  const auto run_of = [&](size_t fit) { return fit * options.passes / fits.size(); };
  for (size_t at = 0; at < fits.size(); ++at) {
    const int64_t own = fits[at].moment_bytes();
    if (at == 0 || run_of(at) != run_of(at - 1) || bytes + own > options.most_bytes) {
      stages.emplace_back();
      bytes = 0;
    }
    bytes += own;
    stages.back().push_back(std::move(fits[at]));
  }
  return stages;
}

RepairPlan plan_repair(const Model& model, const ChannelGroups& groups, const KeptUnits& kept,
                       const RepairOptions& options) {
  const GraphIndex index(model.graph);
  const NamedTensors masks = find_masks(model);
  std::set<std::string> masked;
  for (const Group& group : groups.groups) {
    for (const Member& member : group.members) {
      const auto mask = masks.find(member.constant);
      if (member.role != MemberRole::kInput || mask == masks.end()) continue;
      if (std::ranges::count(mask->second.values<bool>(), false) > 0) masked.insert(member.node);
    }
  }
  const auto inputs = kept_inputs(groups, kept);
  RepairPlan plan;
  Stage fits;
  for (const Node& node : model.graph.nodes) {
    if (!inputs.contains(node.name)) continue;
    auto fit = LayerFit::of(node, index, inputs.at(node.name), options.most_bytes);
    if (masked.contains(node.name)) fit = "its weights are masked";
    plan.layers.push_back({node.name, std::ssize(inputs.at(node.name))});
    if (const auto* reason = std::get_if<std::string>(&fit)) {
      plan.layers.back().reason = *reason;
    } else {
      fits.push_back(std::get<LayerFit>(std::move(fit)));
    }
  }
  plan.stages = split_into_stages(std::move(fits), options);
  return plan;
}

// One pass. Returns a solution for each fit.
std::vector<Tensors> solve_stage(const Stage& stage, Model current, Model original, uint64_t seed,
                                 const Dataset& data, Worker& worker) {
  std::vector<MomentsRequest> requests;
  for (const LayerFit& fit : stage) {
    requests.push_back({fit.add_probes(current, original), fit.probe_weight_shape()});
  }
  const std::vector<LayerMoments> moments =
      gather_moments(current, &original, requests, data, seed, worker);
  return worker.map("repairing", std::ssize(stage),
                    [&](int64_t fit, Worker& /*alone*/) { return stage[fit].solve(moments[fit]); });
}

}  // namespace

UnitScores score_units(const Model& model, const ChannelGroups& groups, const ScoreOptions& options,
                       const Dataset* data, Worker& worker) {
  const auto score_weights = [&](int64_t task, Worker& /*alone*/) {
    const Group& group = groups.groups[task];
    return Tensors{Tensor::of(group.is_prunable()
                                  ? weight_scores(model.graph.constants, group, options.criterion)
                                  : std::vector<double>(group.units))};
  };
  UnitScores scores;
  if (options.criterion == Criterion::kTaylor) {
    for (const Tensor& own : taylor_scores(model, groups, options, *data, worker)) {
      scores.push_back(own.to_vector<double>());
    }
  } else {
    for (const Tensors& own :
         worker.map("scoring channels", std::ssize(groups.groups), score_weights)) {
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

bool has_free_sample_axes(const Model& model) {
  return std::ranges::any_of(model.graph.inputs, [&](const std::string& input) {
    const Shape shape = known_shape(model, input).value_or(Shape{-1, -1});
    return shape.size() > 1 && std::find(shape.begin() + 1, shape.end(), -1) != shape.end();
  });
}

std::map<std::string, int64_t> multiply_adds_on(const Model& model, const Dataset* data) {
  if (data != nullptr && has_free_sample_axes(model)) {
    return count_multiply_adds(model, data->read(0).inputs);
  }
  // Inference alone loses the shapes that a transformer computes.
  try {
    return count_multiply_adds(model, stand_in_inputs(model));
  } catch (const InputError& error) {
    log_debug(fmt::format("counting multiply-adds from the types alone: {}", error.what()));
    return count_multiply_adds(model);
  }
}

std::vector<RepairedLayer> repair(Model& model, ChannelGroups& groups, const KeptUnits& kept,
                                  const RepairOptions& options, const Dataset& data,
                                  Worker& worker) {
  RepairPlan plan = plan_repair(model, groups, kept, options);
  const Model original = model;
  const NamedTensors masks = find_masks(model);
  Model current = model;  // as the cut model will be, up to the layers that are not yet refitted
  for (size_t at = 0; at < plan.stages.size(); ++at) {
    const Stage& stage = plan.stages[at];
    const std::vector<Tensors> solutions =
        solve_stage(stage, current, original, random_bits(options.seed, at), data, worker);
    for (size_t fit = 0; fit < stage.size(); ++fit) {
      RepairedLayer& layer =
          *std::ranges::find(plan.layers, stage[fit].layer(), &RepairedLayer::name);
      if (solutions[fit].empty()) {
        layer.reason = "the calibration data gave it no inputs, or some that are not finite";
      } else {
        layer.refitted = stage[fit].refitted_inputs();
        stage[fit].apply(solutions[fit], model);
        stage[fit].apply(solutions[fit], current);
      }
      stage[fit].disconnect(current);
    }
  }
  if (!masks.empty()) add_masks(model, masks);
  if (model.graph.constants.size() != original.graph.constants.size()) groups = find_groups(model);
  return std::move(plan.layers);
}

int count_repair_passes(const Model& model, const ChannelGroups& groups, const KeptUnits& kept,
                        const RepairOptions& options) {
  return static_cast<int>(plan_repair(model, groups, kept, options).stages.size());
}

}  // namespace wring
