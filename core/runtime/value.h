#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/runtime/executor.h"
#include "core/runtime/operator.h"

// What the few operators need that take sequences or run sub-graphs. The others see only tensors.
namespace wring {

// A tensor, a sequence of tensors, or neither for an absent optional input.
struct Value {
  Tensor tensor;
  std::shared_ptr<Tensors> sequence;  // change it only as its sole owner
};
using Values = std::vector<Value>;

// Moves the tensor out. Throws InputError for a sequence.
Tensor take_tensor(Value& value);

// As Kernel. After the node's own inputs come the tensors that its sub-graphs capture.
using ValueKernel = std::function<Values(Values& inputs, const Observer& observer)>;

// A sub-graph, ready to run.
struct Body {
  // Takes the sub-graph's inputs, then everything that its node captures.
  ValueKernel run;
  size_t input_count = 0;
  std::vector<std::optional<TensorType>> output_types;
};
using Bodies = std::map<std::string, Body>;  // by Graph::role

// Everything but `run`.
Body describe_body(const Model& model, const Graph& graph);

std::optional<TensorType> type_of(const Model& model, const std::string& tensor);

struct ValueOperator {
  std::string op;
  std::function<ValueKernel(NodeReader&, const Bodies&)> build;
};

std::vector<ValueOperator> control_flow_operators();
std::vector<ValueOperator> sequence_operators();

// Null if `node` is in neither table.
const ValueOperator* find_value_operator(const Node& node);

ValueKernel on_values(Kernel kernel);

// Joins tensors of one shape along a new axis.
Tensor stack(Tensors parts, int64_t axis);

}  // namespace wring
