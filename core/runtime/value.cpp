#include "core/runtime/value.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/runtime/limits.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

bool keeps_condition(const Graph& body) {
  if (body.inputs.size() < 2 || body.outputs.empty()) return false;
  std::string condition = body.outputs[0];
  for (auto node = body.nodes.rbegin(); node != body.nodes.rend(); ++node) {
    if (node->op == "Identity" && node->outputs[0] == condition) condition = node->input(0);
  }
  const auto constant = body.constants.find(condition);
  if (constant == body.constants.end()) return condition == body.inputs[1];
  return constant->second.size() == 1 && constant->second.item<bool>();
}

}  // namespace

RunContext::RunContext(const NamedTensors& inputs, PaddingTrace& padding,
                       const MarkedObserver& observer)
    : trace(padding), observe(observer), iteration_limit(most_iterations(inputs)) {}

void RunContext::require_iterations(int64_t count) const {
  if (count <= iteration_limit - iterations) return;
  throw InputError(
      "it does not end within the limit of {} iterations for all the loops of one batch (a "
      "million, "
      "and one for each value of the inputs); check its trip count and its condition",
      iteration_limit);
}

Tensor take_tensor(Value& value) {
  if (value.sequence) throw InputError("a sequence is given where a tensor is needed");
  return std::move(value.tensor);
}

Body describe_body(const Model& model, const Graph& graph) {
  Body body{.input_count = graph.inputs.size(), .never_stops = keeps_condition(graph)};
  for (const std::string& name : graph.outputs) body.output_types.push_back(type_of(model, name));
  return body;
}

std::optional<TensorType> type_of(const Model& model, const std::string& tensor) {
  const auto found = model.types.find(tensor);
  return found == model.types.end() ? std::nullopt : std::optional(found->second);
}

const ValueOperator* find_value_operator(const Node& node) {
  static const std::vector<std::vector<ValueOperator>> kTables = {control_flow_operators(),
                                                                  sequence_operators()};
  if (!node.domain.empty()) return nullptr;
  for (const std::vector<ValueOperator>& table : kTables) {
    const auto found = std::ranges::find(table, node.op, &ValueOperator::op);
    if (found != table.end()) return &*found;
  }
  return nullptr;
}

ValueKernel on_values(Kernel kernel) {
  return [kernel = std::move(kernel)](Values& inputs, RunContext& /*context*/) {
    Tensors tensors;
    tensors.reserve(inputs.size());
    for (Value& input : inputs) tensors.push_back(take_tensor(input));
    Values outputs;
    for (Tensor& output : kernel(tensors)) outputs.push_back({std::move(output)});
    return outputs;
  };
}

Tensor stack(Tensors parts, int64_t axis) {
  for (Tensor& part : parts) part = unsqueeze(part, normalize_axis(axis, part.rank() + 1));
  return parts.size() == 1 ? parts[0] : concatenate(parts, axis);
}

}  // namespace wring
