#include "core/runtime/training_executor.h"

#include <unordered_map>

#include "core/graph/edit.h"
#include "core/runtime/limits.h"

namespace wring {
namespace {

std::vector<Parameter> in_order_of_use(const Graph& graph, const std::vector<Parameter>& all) {
  std::unordered_map<std::string, Parameter> unread;
  for (const Parameter& parameter : all) unread[parameter.name] = parameter;
  std::vector<Parameter> read;
  for_each_node(graph, [&](const Node& node) {
    for (const std::string& input : node.inputs) {
      if (auto entry = unread.extract(input)) read.push_back(std::move(entry.mapped()));
    }
  });
  return read;
}

// Sub-graphs capture their parameters from the main graph, like any other tensor.
Model with_parameters_as_inputs(Model model, const std::vector<Parameter>& parameters) {
  for_each_graph(model.graph, [&](Graph& graph) {
    for (const Parameter& parameter : parameters) {
      const auto constant = graph.constants.extract(parameter.name);
      if (!constant) continue;
      std::vector<Dimension> shape;
      for (const int64_t size : constant.mapped().shape()) shape.push_back({size});
      model.types[parameter.name] = {constant.mapped().dtype(), shape};
    }
  });
  for (const Parameter& parameter : parameters) model.graph.inputs.push_back(parameter.name);
  return model;
}

NodeKernels kernels_of(const TrainingNodes& nodes, MicroBatch& batch) {
  NodeKernels kernels;
  for (const auto& [name, node] : nodes) {
    const ValueKernel forward =
        on_values([node, &batch](Tensors& inputs) { return node->forward(inputs, batch); });
    kernels[name] = [forward, &batch](Values& inputs, RunContext& context) {
      batch.begin_node(inputs.at(0).marks);
      return forward(inputs, context);
    };
  }
  return kernels;
}

}  // namespace

Model computing(Model model, const std::vector<std::string>& tensors) {
  model.graph.outputs = tensors;
  remove_unused(model);
  return model;
}

TrainingExecutor::TrainingExecutor(const TrainingProblem& problem, Device& device,
                                   MicroBatch& batch)
    : device_(device), inputs_(problem.model.graph.inputs), tensors_(problem.tensors) {
  Model model = computing(problem.model, tensors_);
  parameters_ = in_order_of_use(model.graph, problem.parameters);
  plan_ = RecomputingPlan(prepare_plan(with_parameters_as_inputs(std::move(model), parameters_),
                                       device, problem.cuts, weight_bytes(problem.model),
                                       kernels_of(problem.nodes, batch), problem.copies()));
}

MarkedTensors TrainingExecutor::run(const NamedTensors& inputs, PaddingTrace trace,
                                    const Tensors& values) const {
  Values arguments;
  for (const std::string& name : inputs_) {
    arguments.push_back(argument(name, inputs.at(name), device_, trace));
  }
  for (const Tensor& value : values) arguments.push_back({value});
  const MarkedObserver nobody;
  RunContext context(inputs, trace, nobody);
  Values outputs = plan_.run(arguments, context);
  MarkedTensors named;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    named[tensors_[i]] = {take_tensor(outputs[i]), outputs[i].marks};
  }
  return named;
}

}  // namespace wring
