#include "core/runtime/executor.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/files/foreign_values.h"
#include "core/graph/index.h"
#include "core/runtime/fused.h"
#include "core/runtime/late_weights.h"
#include "core/runtime/limits.h"
#include "core/runtime/plan.h"
#include "core/runtime/preparation.h"
#include "core/runtime/registry.h"
#include "core/runtime/scaled_products.h"

namespace wring {
namespace {

constexpr size_t kNodesNamed = 3;

Model needed_part(Model model, const NameSet& observed) {
  prune(model.graph, observed);
  expand_functions(model);
  dequantize_scaled_products(model);
  prune(model.graph, observed);
  return model;
}

// Why `node` cannot run; empty if it can.
std::vector<std::string> find_problems(const Model& model, const Node& node) {
  NodeReader reader(node, model.opset);
  try {
    if (const Operator* definition = find_operator(node)) {
      definition->build(reader);
    } else if (const ValueOperator* value_operator = find_value_operator(node)) {
      Bodies bodies;
      for (const Graph& graph : node.subgraphs) bodies[graph.role] = describe_body(model, graph);
      value_operator->build(reader, bodies);
    } else if (!read_fused_node(reader)) {
      // Loading leaves no other Constant nodes.
      return {node.op == "Constant" ? "strings are not supported"
                                    : "the operator is not supported"};
    }
  } catch (const InputError& error) {
    return {error.what()};
  }
  std::vector<std::string> problems = reader.unread_attributes();
  for (std::string& problem : problems) {
    problem = fmt::format("attribute '{}' is not supported", problem);
  }
  return problems;
}

std::vector<std::string> list_problems(const Model& expanded) {
  std::map<std::string, std::vector<std::string>> nodes_by_problem;
  for_each_node(expanded.graph, [&](const Node& node) {
    const std::string op = node.domain.empty() ? node.op : node.domain + "." + node.op;
    for (const std::string& problem : find_problems(expanded, node)) {
      nodes_by_problem[op + ": " + problem].push_back("'" + node.name + "'");
    }
  });
  std::vector<std::string> lines;
  lines.reserve(nodes_by_problem.size());
  for (const auto& [problem, nodes] : nodes_by_problem) {
    lines.push_back(fmt::format("{} ({} {})", problem, nodes.size() == 1 ? "node" : "nodes",
                                join(nodes, kNodesNamed)));
  }
  for (const auto& [name, type] : foreign_outputs(expanded)) {
    lines.push_back(fmt::format("output '{}': the type {} is not supported", name, type));
  }
  return lines;
}

void refuse_if_any(const std::vector<std::string>& problems) {
  if (problems.empty()) return;
  std::string message = "wring cannot run this model; export it without the following:";
  for (const std::string& problem : problems) message += "\n  " + problem;
  throw InputError(message);
}

void require_defined(const Model& model, const std::vector<std::string>& observed) {
  const GraphIndex index(model.graph);
  for (const std::string& name : observed) {
    if (index.scope(name) == nullptr) throw InputError("the model has no tensor '{}'", name);
  }
}

struct ModelInput {
  std::string name;
  DType dtype;
  std::optional<Shape> shape;

  void check(const Tensor& given) const {
    if (given.dtype() != dtype) {
      throw InputError("input '{}' is {}, but the model takes {}", name, name_of(given.dtype()),
                       name_of(dtype));
    }
    const auto fits = [](int64_t wanted, int64_t size) { return wanted < 0 || wanted == size; };
    if (shape && !std::ranges::equal(*shape, given.shape(), fits)) {
      throw InputError("input '{}' has shape {}, but the model takes {}", name,
                       to_string(given.shape()), to_string(*shape));
    }
  }
};

}  // namespace

void require_supported(const Model& model) { refuse_if_any(unsupported_nodes(model)); }

std::vector<std::string> unsupported_nodes(const Model& model) {
  return list_problems(needed_part(model, {}));
}

Plan prepare_plan(const Model& model, Device& device, const std::vector<std::string>& observed,
                  int64_t weight_bytes, const NodeKernels& replaced, WeightCopies copies) {
  const FoldingRules rules{
      .kept = {observed.begin(), observed.end()},
      .may_fold = [&](const Node& node) { return !replaced.contains(node.name); }};
  Model prepared = needed_part(model, rules.kept);
  refuse_if_any(list_problems(prepared));
  std::optional<NameSet> late_weights;
  {
    const MemoryAllowance allowance = allowance_for_constants(weight_bytes);
    if (copies == WeightCopies::kPerUse) {
      late_weights = evaluate_all_but_weights(prepared, rules);
    } else {
      evaluate_constants(prepared, rules);
    }
  }
  return make_plan(prepared, device, observed, replaced, late_weights);
}

struct Executor::State {
  Device* device;
  std::vector<std::string> input_names;
  int64_t weight_bytes;
  std::vector<ModelInput> inputs;
  Plan plan;
};

Executor::Executor(const Model& model, Device& device, const std::vector<std::string>& observed,
                   WeightCopies copies)
    : state_(std::make_unique<State>(State{&device, model.graph.inputs, weight_bytes(model)})) {
  require_defined(model, observed);
  state_->plan = prepare_plan(model, device, observed, state_->weight_bytes, {}, copies);
  for (const std::string& name : model.graph.inputs) {
    state_->inputs.push_back({name, model.types.at(name).dtype, known_shape(model, name)});
  }
}

Executor::~Executor() = default;
Executor::Executor(Executor&&) noexcept = default;

Tensors Executor::run(const NamedTensors& inputs, const Observer& observer) const {
  PaddingTrace no_padding;
  MarkedObserver observe;
  if (observer) observe = [&](size_t place, const MarkedTensor& x) { observer(place, x.value); };
  Tensors outputs;
  for (MarkedTensor& output : run(inputs, no_padding, observe)) {
    outputs.push_back(std::move(output.value));
  }
  return outputs;
}

std::vector<MarkedTensor> Executor::run(const NamedTensors& inputs, PaddingTrace& trace,
                                        const MarkedObserver& observer) const {
  for (const auto& [name, value] : inputs) {
    if (std::ranges::find(state_->input_names, name) == state_->input_names.end()) {
      throw InputError("the model has no input '{}'; {}", name, suggest(name, state_->input_names));
    }
  }
  // The caller's references to the inputs keep kernels from working in place on them.
  Values arguments;
  for (const ModelInput& input : state_->inputs) {
    const auto given = inputs.find(input.name);
    if (given == inputs.end()) {
      throw InputError("input '{}' is missing; the model takes {}", input.name,
                       join(state_->input_names));
    }
    input.check(given->second);
    arguments.push_back(argument(input.name, given->second, *state_->device, trace));
  }
  const MemoryAllowance allowance = allowance_for_run(state_->weight_bytes, inputs);
  RunContext context(inputs, trace, observer);
  std::vector<MarkedTensor> outputs;
  for (Value& output : state_->plan.run(arguments, context)) {
    outputs.push_back({take_tensor(output), output.marks});
  }
  return outputs;
}

}  // namespace wring
