#include <algorithm>
#include <unordered_map>
#include <utility>

#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/runtime/simplify/passes.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Follows the result of each Shape node as a tensor in which -1 stands for a dynamic size.
class DimensionTracker {
 public:
  explicit DimensionTracker(const Model& model) : model_(model), index_(model.graph) {}

  // The node's value, if it is made of fixed sizes only. Give it the nodes in execution order.
  Tensor visit(const Node& node) {
    const Tensor sizes = evaluate(node);
    if (!sizes.defined()) return {};
    sizes_[node.outputs.front()] = sizes;
    const auto is_dynamic = [](int64_t size) { return size < 0; };
    return std::ranges::any_of(sizes.to_vector<int64_t>(), is_dynamic) ? Tensor{}
                                                                       : row_major(sizes);
  }

 private:
  static Tensor range(const Tensor& sizes, int64_t start, int64_t end) {
    const auto position = [count = sizes.size()](int64_t index) {
      return std::clamp<int64_t>(index < 0 ? index + count : index, 0, count);
    };
    const int64_t count = position(end) - position(start);
    return count > 0 ? slice(sizes, 0, position(start), count) : Tensor{};
  }

  Tensor evaluate(const Node& node) const {
    if (is_op(node, "Shape")) {
      // The sizes that a file declares for an output may be stale.
      if (index_.is_output(node.input(0))) return {};
      const std::optional<Shape> shape = known_shape(model_, node.input(0));
      if (!shape) return {};
      return range(Tensor::of(*shape), node.integer("start", 0),
                   node.integer("end", std::ssize(*shape)));
    }
    const auto found = sizes_.find(node.input(0));
    if (found == sizes_.end() || found->second.rank() != 1) return {};
    if (is_op(node, "Gather")) return evaluate_gather(node, found->second);
    if (is_op(node, "Slice")) return evaluate_slice(node, found->second);
    for (const DType dtype : {DType::kInt32, DType::kInt64}) {
      if (is_op(node, "Cast") && node.integer("to", 0) == dtype_to_onnx(dtype)) {
        return cast(found->second, dtype);
      }
    }
    return {};
  }

  Tensor evaluate_gather(const Node& node, const Tensor& sizes) const {
    const Tensor* indices = index_.constant(node.input(1));
    if (indices == nullptr) return {};
    // A branch that is never taken may ask for an axis that is not there.
    for (const int64_t index : indices->to_vector<int64_t>()) {
      if (index < -sizes.size() || index >= sizes.size()) return {};
    }
    return take(sizes, *indices, 0);
  }

  Tensor evaluate_slice(const Node& node, const Tensor& sizes) const {
    const auto number = [&](size_t input) -> std::optional<int64_t> {
      const Tensor* value = index_.constant(node.input(input));
      if (value == nullptr || value->size() != 1) return std::nullopt;
      return value->item<int64_t>();
    };
    const std::optional<int64_t> start = number(1);
    const std::optional<int64_t> end = number(2);
    if (!start || !end || !(node.input(4).empty() || number(4) == 1)) return {};
    return range(sizes, *start, *end);
  }

  const Model& model_;
  GraphIndex index_;
  std::unordered_map<std::string, Tensor> sizes_;
};

}  // namespace

bool fold_fixed_dimensions(Model& model) {
  DimensionTracker tracker(model);
  std::unordered_map<const Node*, Tensor> values;
  for_each_node(std::as_const(model.graph), [&](const Node& node) {
    if (Tensor value = tracker.visit(node); value.defined()) values[&node] = std::move(value);
  });
  for_each_graph(model.graph, [&](Graph& graph) {
    for (Node& node : graph.nodes) {
      const auto value = values.find(&node);
      if (value == values.end()) continue;
      value->second.freeze();
      graph.constants[node.outputs.front()] = value->second;
      node.outputs.clear();
    }
  });
  remove_unused(model);
  return !values.empty();
}

}  // namespace wring
