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
  Tensor marks;                       // see padding.h
};
using Values = std::vector<Value>;

// Moves the tensor out. Throws InputError for a sequence.
Tensor take_tensor(Value& value);

// What the graphs of one run share.
struct RunContext {
  // For a run on `inputs`. The other references must outlive it.
  RunContext(const NamedTensors& inputs, PaddingTrace& padding, const MarkedObserver& observer);

  // Throws InputError unless Loop and Scan may go round `count` more times.
  void require_iterations(int64_t count) const;

  PaddingTrace& trace;
  const MarkedObserver& observe;
  int64_t iteration_limit;
  int64_t iterations = 0;
};

// As Kernel. After the node's own inputs come the tensors that its sub-graphs capture.
using ValueKernel = std::function<Values(Values& inputs, RunContext& context)>;

// A sub-graph, ready to run.
struct Body {
  // Takes the sub-graph's inputs, then everything that its node captures.
  ValueKernel run;
  size_t input_count = 0;
  std::vector<std::optional<TensorType>> output_types;
  // Of a Loop's: whether the condition that it gives is the one that it got, or always true.
  bool never_stops = false;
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
