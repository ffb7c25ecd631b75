#include "core/runtime/segment.h"

#include "core/graph/edit.h"
#include "core/graph/packed/unpack_node.h"
#include "core/runtime/late_weights.h"
#include "core/runtime/limits.h"
#include "core/runtime/narrow_matrices.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

Model with_borrowed_constants(Model model) {
  for_each_graph(model.graph, [](Graph& graph) {
    for (auto& [name, value] : graph.constants) value = borrowed(value);
  });
  return model;
}

// Matrices travel as they are stored, and are widened or unpacked where they arrive.
Model with_stored_matrices_on(Device& device, Model model) {
  if (&device == &host()) return model;
  remove_unused(model);
  for (const Node& node : model.graph.nodes) {
    const auto stored = model.graph.constants.find(node.input(0));
    if ((node.op != "Cast" && !is_unpacking(node)) || stored == model.graph.constants.end())
      continue;
    Tensor& matrix = stored->second;
    if (matrix.rank() == 2 && is_large_weight(matrix)) matrix = place(matrix, device);
  }
  return model;
}

}  // namespace

BatchOrigin::BatchOrigin(int64_t weight_bytes, const NamedTensors& inputs, PaddingTrace trace)
    : padding(std::move(trace)), bytes(weight_bytes), iteration_limit(most_iterations(inputs)) {
  for (const auto& [name, input] : inputs) bytes += input.byte_count();
}

Segment::Segment(Model slice, int64_t weight_bytes, Device& device, Precision precision)
    : device_(device),
      precision_(precision),
      inputs_(slice.graph.inputs),
      plan_(prepare_plan(with_borrowed_constants(with_matrices_in(
                             precision, with_stored_matrices_on(device, std::move(slice)))),
                         device, {}, weight_bytes)) {}

Values Segment::run(const Fetch& fetch, BatchOrigin origin) const {
  Values arguments(inputs_.size());
  for (size_t at = 0; at < inputs_.size(); ++at) {
    if (plan_.arguments[at].slot == Plan::kNoSlot) continue;
    Value& value = arguments[at] = fetch(inputs_[at]);
    if (value.tensor.defined()) value.tensor = place(value.tensor, device_);
    if (!value.sequence) continue;
    for (Tensor& item : *value.sequence) item = place(item, device_);
  }
  const MemoryAllowance allowance = allowance_for_run(origin.bytes, {});
  const PrecisionScope products(precision_);
  const MarkedObserver nobody;
  RunContext context({}, origin.padding, nobody);
  context.iteration_limit = origin.iteration_limit;
  return plan_.run(arguments, context);
}

}  // namespace wring
