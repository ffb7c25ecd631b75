#include "quant/qat/training.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <set>
#include <utility>

#include "core/graph/index.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/calibrate/activation_grids.h"
#include "quant/layer.h"
#include "quant/qat/range_method.h"

namespace wring {
namespace {

// A learning quantizer reads its method's parameter after x, the scale and the zero point.
constexpr size_t kParameterInput = 3;

// Values that are not finite count as zero. On a GPU, a look at whether there are any would wait
// for all the work before it, which costs more than a pass that clears them.
Tensor finite_extreme(ReduceOp op, const Tensor& x) {
  if (&x.device() == &host()) {
    Tensor extreme = reduce(op, x, all_axes(x));
    if (std::isfinite(extreme.item<double>())) return extreme;
  }
  return reduce(op, map_list(MapOp::kClampGrad, {x, x}, {-HUGE_VAL, HUGE_VAL}), all_axes(x));
}

Tensor no_reach() { return full({2}, 0, DType::kFloat32); }

// How far the finite values of `x`, cut to `relevant`, reach below zero and above it: two numbers,
// which stay on x's device. It takes a second pass only for a lower end that can matter.
Tensor reach_of(const Tensor& x, Interval relevant, bool centred) {
  if (x.size() == 0) return no_reach();
  const auto end = [&](ReduceOp op, double low, double high) {
    return map(MapOp::kClamp, cast(reshape(finite_extreme(op, x), {1}), DType::kFloat32),
               {low, high});
  };
  if (centred && relevant == Interval::everything()) {
    return broadcast_to(end(ReduceOp::kAbsMax, 0, HUGE_VAL), {2});
  }
  const Tensor above =
      end(ReduceOp::kMax, std::max(relevant.low, 0.0), std::max(relevant.high, 0.0));
  const Tensor below =
      relevant.low < 0
          ? map(MapOp::kAbs, end(ReduceOp::kMin, relevant.low, std::min(relevant.high, 0.0)))
          : full({1}, 0, DType::kFloat32, x.device());
  return centred ? broadcast_to(map(MapOp::kMax, below, above), {2})
                 : concatenate({below, above}, 0);
}

// A grid that moves. The strings name the model's constants.
struct TrainedGrid {
  std::unique_ptr<RangeMethod> method;
  std::string scale;
  std::string zero_point;
  std::string weight;     // that it rounds; empty for an activation
  std::string parameter;  // empty if nothing is learned
  bool centred = false;
  std::mutex mutex;
  Tensor reach;  // of this rank's values in this step; undefined if it has seen none
};

using TrainedGrids = std::vector<std::shared_ptr<TrainedGrid>>;

TrainedGrids following_extremes(TrainedGrids grids) {
  std::erase_if(grids, [](const auto& grid) { return !grid->method->follows_extremes(); });
  return grids;
}

void store_grids(const TrainedGrids& grids, Model& model) {
  std::map<std::string, Tensor*> constants;
  for_each_graph(model.graph, [&](Graph& graph) {
    for (auto& [name, value] : graph.constants) constants[name] = &value;
    for (Node& node : graph.nodes) {
      if (is_quantizer(node)) node.inputs.resize(kParameterInput);
    }
  });
  const auto read = [&](const std::string& name) {
    return name.empty() ? Tensor() : *constants.at(name);
  };
  const auto write = [&](const std::string& name, const Tensor& value) {
    (*constants.at(name) = row_major(to_device(value, host()))).freeze();
  };
  for (const auto& grid : grids) {
    const Quantizer quantizer = grid->method->grid(read(grid->weight), read(grid->parameter));
    write(grid->scale, quantizer.scale);
    write(grid->zero_point, quantizer.zero_point);
    model.graph.constants.erase(grid->parameter);
  }
}

class MovingQuantizer final : public TrainingNode {
 public:
  struct Role {
    std::string input;
    Interval relevant = Interval::everything();  // the values that the grid need cover
    bool is_copy = false;                        // its input is on the grid already
  };

  // One node is given `all` the grids, and acts for them between steps.
  MovingQuantizer(std::shared_ptr<TrainedGrid> grid, Role role, TrainedGrids all)
      : grid_(std::move(grid)), role_(std::move(role)), all_(std::move(all)) {}

  Tensors forward(Tensors& inputs, MicroBatch& batch) override {
    Tensor x = std::move(inputs[0]);
    if (role_.is_copy) return single(std::move(x));
    if (grid_->method->follows_extremes()) {
      const Tensor reach = reach_of(without_padding(x, batch), role_.relevant, grid_->centred);
      const std::scoped_lock lock(grid_->mutex);
      grid_->reach = grid_->reach.defined() ? map(MapOp::kMax, grid_->reach, reach) : reach;
    }
    return single(grid_->method->round(std::move(x), optional_input(inputs, kParameterInput)));
  }

  Tensor take_sightings() override {
    Tensors reaches;
    for (const auto& grid : following_extremes(all_)) {
      reaches.push_back(grid->reach.defined() ? std::exchange(grid->reach, {}) : no_reach());
    }
    // Adding zero takes the sign off any zero, which would depend on who saw what first.
    return reaches.empty() ? Tensor() : cast(concatenate(reaches, 0) + 0.0, DType::kFloat64);
  }

  void end_step(const Tensor& sightings) override {
    const std::vector<double> reaches = sightings.to_vector<double>();
    const double* reach = reaches.data();
    for (const auto& grid : following_extremes(all_)) {
      if (const Interval seen{-reach[0], reach[1]}; seen.magnitude() > 0)
        grid->method->follow(seen);
      reach += 2;
    }
  }

  Tensors state() const override {
    Tensors states;
    for (const auto& grid : all_) states.push_back(Tensor::of(grid->method->state()));
    return states;
  }

  void restore(const Tensors& states) override {
    for (size_t i = 0; i < all_.size(); ++i) {
      all_[i]->method->restore(states.at(i).values<double>());
      all_[i]->reach = {};
    }
  }

  void store(Model& model) const override {
    if (!all_.empty()) store_grids(all_, model);
  }

 private:
  // Zero takes its place, since every range holds that anyway.
  Tensor without_padding(const Tensor& x, const MicroBatch& batch) const {
    const Tensor unpadded = batch.unpadded(x.shape());
    if (!unpadded.defined()) return detach(x);
    return map(MapOp::kSelect, unpadded, detach(x), Tensor::scalar(0.0F));
  }

  std::shared_ptr<TrainedGrid> grid_;
  Role role_;
  TrainedGrids all_;
};

// What the Relu or Clip that makes `tensor` confines it to.
Interval activation_bounds(const std::string& tensor, const GraphIndex& index) {
  Interval bounds = Interval::everything();
  const Node* node = index.producer(tensor);
  if (node != nullptr && node->op == "Relu") bounds.low = 0;
  if (node != nullptr && node->op == "Clip") {
    if (const Tensor* low = index.constant(node->input(1))) bounds.low = low->item<double>();
    if (const Tensor* high = index.constant(node->input(2))) bounds.high = high->item<double>();
  }
  return bounds;
}

// The quantizers that share a grid.
using Sharers = std::vector<const Node*>;

class GridFinder {
 public:
  GridFinder(const TrainingProblem& problem, const QatOptions& options,
             const std::function<bool(const Node&)>& frozen)
      : index_(problem.model.graph), options_(options), frozen_(frozen) {
    for (const Parameter& parameter : problem.parameters) trained_.insert(parameter.name);
  }

  // Null if the grid stays as it is.
  std::shared_ptr<TrainedGrid> find(const Sharers& sharers) const {
    const Node& first = *sharers.front();
    const Quantizer calibrated = *find_quantizer(index_, first.outputs[0]);
    if (calibrated.ranging == Ranging::kFixed) return nullptr;
    const auto grid = std::make_shared<TrainedGrid>();
    grid->scale = first.inputs[1];
    grid->zero_point = first.inputs[2];
    if (rounds_weights(first)) {
      grid->weight = first.inputs[0];
      if (!trained_.contains(grid->weight)) return nullptr;
      grid->method = make_weight_method({.calibrated = calibrated, .options = options_});
    } else if (std::ranges::any_of(sharers,
                                   [&](const Node* node) { return serves_training(*node); })) {
      grid->centred = is_centred(calibrated);
      grid->method = make_activation_method({calibrated, bounds(sharers, calibrated), options_});
    }
    return grid->method ? grid : nullptr;
  }

  MovingQuantizer::Role role(const Node& quantizer) const {
    const std::string& input = quantizer.inputs[0];
    MovingQuantizer::Role role{input, relevant_values(input, index_)};
    if (role.relevant == Interval::everything()) {
      role.relevant = relevant_values(quantizer.outputs[0], index_);
    }
    if (activation_bounds(input, index_).low >= 0) role.relevant.low = 0;
    const Node* source = index_.producer(input);
    while (source != nullptr && only_moves_values(*source)) {
      source = index_.producer(source->inputs[0]);
    }
    role.is_copy =
        source != nullptr && is_quantizer(*source) && source->inputs[1] == quantizer.inputs[1];
    return role;
  }

 private:
  bool rounds_weights(const Node& quantizer) const {
    return std::ranges::any_of(index_.uses(quantizer.outputs[0]), [&](const GraphIndex::Use& use) {
      const std::optional<Layer> layer = find_layer(*use.node, index_);
      return layer && layer->weight_input == use.input;
    });
  }

  // Whether its values reach an output, or a node that is not frozen, as they are.
  bool serves_training(const Node& node) const {
    return std::ranges::any_of(node.outputs, [&](const std::string& output) {
      return index_.is_output(output) ||
             std::ranges::any_of(index_.uses(output), [&](const GraphIndex::Use& use) {
               const Node& reader = *use.node;
               return is_quantizer(reader) || only_moves_values(reader) ? serves_training(reader)
                                                                        : !frozen_(reader);
             });
    });
  }

  // A runtime drops a Relu or Clip, and so can fuse the layer before it, only if the grid lies
  // within its bounds. Those that the calibrated grid meets must go on holding.
  Interval bounds(const Sharers& sharers, const Quantizer& calibrated) const {
    const Interval span = as_grid(calibrated).span();
    Interval result = Interval::everything();
    if (calibrated.ranging == Ranging::kSymmetric && !is_centred(calibrated)) result.low = 0;
    for (const Node* quantizer : sharers) {
      const Interval own = activation_bounds(quantizer->inputs[0], index_);
      if (span.clamped_to(own) == span) result = result.clamped_to(own);
    }
    return result;
  }

  const GraphIndex index_;
  const QatOptions& options_;
  const std::function<bool(const Node&)>& frozen_;
  std::set<std::string> trained_;
};

void add_parameters(const TrainedGrids& grids, TrainingProblem& problem) {
  Graph& graph = problem.model.graph;
  NameMaker names(graph);
  std::map<std::string, std::string> by_scale;
  for (const auto& grid : grids) {
    const Tensor initial = grid->method->initial_parameter();
    if (!initial.defined()) continue;
    by_scale[grid->scale] = grid->parameter = names.make(grid->scale + "/learned");
    (graph.constants[grid->parameter] = initial).freeze();
    problem.parameters.push_back(
        {.name = grid->parameter, .decays = false, .rate_multiplier = kRangeRateMultiplier});
  }
  for_each_node(graph, [&](Node& node) {
    if (is_quantizer(node) && by_scale.contains(node.inputs[1])) {
      node.inputs.push_back(by_scale.at(node.inputs[1]));
    }
  });
}

}  // namespace

void add_quantizer_training(TrainingProblem& problem, const QatOptions& options,
                            const std::function<bool(const Node&)>& frozen) {
  const Graph& graph = problem.model.graph;
  std::map<std::string, Sharers> by_scale;
  for_each_node(graph, [&](const Node& node) {
    if (is_quantizer(node) && ranging_of(node) != Ranging::kDynamic) {
      by_scale[node.inputs[1]].push_back(&node);
    }
  });

  const GridFinder finder(problem, options, frozen);
  TrainedGrids grids;
  for (const auto& [scale, sharers] : by_scale) {
    if (auto grid = finder.find(sharers)) grids.push_back(std::move(grid));
  }
  TrainedGrids unassigned = grids;
  for (const auto& grid : grids) {
    for (const Node* node : by_scale.at(grid->scale)) {
      problem.nodes[node->name] = std::make_shared<MovingQuantizer>(grid, finder.role(*node),
                                                                    std::exchange(unassigned, {}));
    }
  }
  add_parameters(grids, problem);
}

}  // namespace wring
