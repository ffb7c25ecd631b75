#include "core/runtime/value.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/tensor/layout.h"

namespace wring {

Tensor take_tensor(Value& value) {
  if (value.sequence) throw InputError("a sequence is given where a tensor is needed");
  return std::move(value.tensor);
}

Body describe_body(const Model& model, const Graph& graph) {
  Body body{.input_count = graph.inputs.size()};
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
  return [kernel = std::move(kernel)](Values& inputs, const Observer& /*observer*/) {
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
