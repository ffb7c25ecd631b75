#include <algorithm>
#include <unordered_map>

#include "core/base/error.h"
#include "core/runtime/fusion.h"
#include "core/runtime/late_weights.h"
#include "core/runtime/plan.h"
#include "core/runtime/registry.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

constexpr int64_t kLargestShapeTensor = 64;

// What the plans of a model's graphs share.
struct Context {
  const Model& model;
  Device& device;
  GraphIndex index;
  const NodeKernels& replaced;
  const std::optional<NameSet>& late_weights;
  NameSet observed;
  NameSet unfused;  // the observed tensors, and the outputs of replaced nodes
  std::unordered_map<std::string, std::vector<size_t>> observed_positions;
  std::unordered_map<std::string, Tensor> placed_constants;
};

// Plans a graph from its outputs back. So the first use that it meets of a tensor is the last to
// run, and a node that a fusion replaced is dropped because nothing asks for its outputs.
class Planner {
 public:
  Planner(Context& context, const Graph& graph) : context_(context), graph_(graph) {}

  Plan plan(const std::vector<std::string>& captures) && {
    plan_.outputs = operands(sources(graph_.outputs));
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      if (is_needed(*node)) add_step(*node);
    }
    add_observed_constants();
    std::ranges::reverse(plan_.steps);
    plan_.arguments = results(graph_.inputs);
    // A captured tensor is observed in the graph that defines it.
    for (const std::string& name : captures) plan_.arguments.push_back({slot_of(name)});
    plan_.slot_count = static_cast<int>(slots_.size());
    plan_.opset = context_.model.opset;
    return std::move(plan_);
  }

 private:
  bool is_needed(const Node& node) const {
    // A sub-graph that was not pruned has a use, if only to be observed.
    return !node.subgraphs.empty() ||
           std::ranges::any_of(node.outputs, [&](const std::string& name) {
             return slots_.contains(name) || context_.observed.contains(name);
           });
  }

  void add_step(const Node& node) {
    const Node* named = &node;
    Plan::Step step;
    std::vector<Source> inputs = sources(node.inputs);
    NodeReader reader(node, context_.model.opset);
    if (const ValueOperator* value_operator = find_value_operator(node)) {
      const std::vector<std::string> captures = variable_captures(node);
      step.kernel = value_operator->build(reader, plan_bodies(node, captures));
      for (const std::string& name : captures) inputs.push_back({name});
    } else if (context_.replaced.contains(node.name)) {
      step.kernel = context_.replaced.at(node.name);
    } else if (auto fusion = fuse(Match(context_.model, context_.index, context_.unfused, node))) {
      named = fusion->main_node;
      step.kernel = on_values(std::move(fusion->kernel));
      inputs = std::move(fusion->inputs);
    } else {
      step.kernel = on_values(find_operator(node)->build(reader));
    }
    step.description = fmt::format("node '{}' ({})", named->name, named->op);
    if (node.subgraphs.empty()) step.marked_as = *named;
    step.outputs = results(node.outputs);
    step.inputs = operands(inputs);
    plan_.steps.push_back(std::move(step));
  }

  void add_observed_constants() {
    for (const auto& [name, value] : graph_.constants) {
      if (!context_.observed.contains(name)) continue;
      const auto pass_on = [](Values& inputs, RunContext& /*context*/) { return inputs; };
      plan_.steps.push_back({name, pass_on, {operand({name})}, results({name})});
    }
  }

  std::vector<std::string> variable_captures(const Node& node) const {
    std::vector<std::string> captures = captured_inputs(node);
    std::erase_if(captures, [&](const std::string& name) { return context_.index.constant(name); });
    return captures;
  }

  Bodies plan_bodies(const Node& node, const std::vector<std::string>& captures) const {
    Bodies bodies;
    for (const Graph& graph : node.subgraphs) {
      Body& body = bodies[graph.role] = describe_body(context_.model, graph);
      body.run = [plan = std::make_shared<const Plan>(Planner(context_, graph).plan(captures))](
                     Values& values, RunContext& context) { return plan->run(values, context); };
    }
    return bodies;
  }

  int slot_of(const std::string& name) const {
    const auto found = slots_.find(name);
    return found == slots_.end() ? Plan::kNoSlot : found->second;
  }

  std::vector<Plan::Result> results(const std::vector<std::string>& names) const {
    std::vector<Plan::Result> list;
    for (const std::string& name : names) {
      Plan::Result& result = list.emplace_back(Plan::Result{slot_of(name)});
      if (context_.observed.contains(name)) result.observed = context_.observed_positions.at(name);
      result.is_weight = context_.late_weights && context_.late_weights->contains(name);
    }
    return list;
  }

  std::vector<Plan::Operand> operands(const std::vector<Source>& inputs) {
    std::vector<Plan::Operand> list(inputs.size());
    for (size_t i = inputs.size(); i-- > 0;) list[i] = operand(inputs[i]);
    return list;
  }

  Plan::Operand operand(const Source& source) {
    if (source.constant.defined()) return {.constant = place_frozen(source.constant)};
    if (source.name.empty()) return {};
    if (const Tensor* constant = context_.index.constant(source.name)) {
      // A loop's body would make its copies again in every iteration, and a convolution's are small
      // beside the time that they take.
      const bool keeps_none = context_.late_weights && &graph_ == &context_.model.graph &&
                              constant->rank() <= 2 && is_large_weight(*constant);
      Device* borrower = keeps_none ? &context_.device : nullptr;
      Tensor& placed = context_.placed_constants[source.name];
      if (!placed.defined()) {
        if (keeps_none && !borrower->has_room_for(constant->byte_count())) {
          return {.constant = *constant, .borrower = borrower};
        }
        placed = place_frozen(*constant);
      }
      return {.constant = placed, .borrower = borrower};
    }
    const auto [entry, is_new] = slots_.emplace(source.name, static_cast<int>(slots_.size()));
    return {.slot = entry->second, .is_last_use = is_new};
  }

  Tensor place_frozen(const Tensor& constant) const {
    Tensor placed = place(constant, context_.device);
    placed.freeze();
    return placed;
  }

  Context& context_;
  const Graph& graph_;
  Plan plan_;
  std::unordered_map<std::string, int> slots_;
};

}  // namespace

Plan make_plan(const Model& model, Device& device, const std::vector<std::string>& observed,
               const NodeKernels& replaced, const std::optional<NameSet>& late_weights) {
  Context context{model,    device,       GraphIndex(model.graph),
                  replaced, late_weights, {observed.begin(), observed.end()}};
  context.unfused = context.observed;
  for_each_node(model.graph, [&](const Node& node) {
    if (replaced.contains(node.name))
      context.unfused.insert(node.outputs.begin(), node.outputs.end());
  });
  for (size_t i = 0; i < observed.size(); ++i) context.observed_positions[observed[i]].push_back(i);
  return Planner(context, model.graph).plan({});
}

Value argument(const std::string& name, const Tensor& value, Device& device,
               const PaddingTrace& trace) {
  const auto marks = trace.inputs.find(name);
  const bool is_marked = marks != trace.inputs.end() && value.size() > 0;
  return {.tensor = place(value, device), .marks = is_marked ? marks->second : Tensor()};
}

Tensor place(const Tensor& x, Device& device) {
  const bool is_shape_like = !is_floating(x.dtype()) && x.size() <= kLargestShapeTensor;
  return to_device(x, is_shape_like ? host() : device);
}

}  // namespace wring
