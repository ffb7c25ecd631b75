#include "quant/lower/optimizer_guards.h"

#include <algorithm>
#include <optional>
#include <unordered_set>
#include <utility>

#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "quant/layer.h"
#include "quant/lower/biased_products.h"

namespace wring {
namespace {

bool has_op(const Node* node, std::string_view op) { return node != nullptr && node->op == op; }

// The optimizer matches neighbouring nodes, so a one-input Sum between two of them hides each from
// the other.
class Guard {
 public:
  explicit Guard(const Model& model)
      : model_(model), original_(model.graph), index_(original_), names_(original_) {
    for_each_node(original_, [&](const Node& node) {
      if (node.op == "DequantizeLinear" ||
          (only_moves_values(node) && dequantized_.contains(node.inputs[0]))) {
        dequantized_.insert(node.outputs.begin(), node.outputs.end());
      }
    });
  }

  void edit(Graph& graph) {
    for (Node& node : graph.nodes) {
      if (node.op == "AveragePool" && !is_dilated(node)) node.attributes.erase("dilations");
      if (!dequantized_.contains(node.input(0))) continue;
      if (must_not_see_quantizer(node)) {
        const std::string hidden = names_.make(node.name + "/float_input");
        add("Sum", {std::exchange(node.inputs[0], hidden)}, hidden);
      }
      if (has_float_addend(node)) {
        const std::string addend = node.inputs[2];
        node.inputs.pop_back();
        append(node, "Add", "/product", {addend});
      } else if ((node.op == "Gemm" || node.op == "MatMul") && readers_prevent_fusion(node)) {
        append(node, "Sum", "/product", {});
      }
    }
    std::ranges::move(std::exchange(added_, {}), std::back_inserter(graph.nodes));
  }

 private:
  void add(const std::string& op, std::vector<std::string> inputs, const std::string& output) {
    added_.push_back({names_.make(output + "/" + op), op, std::move(inputs), {output}});
  }

  // Puts an `op` between the node and its readers.
  void append(Node& node, const std::string& op, const char* suffix,
              std::vector<std::string> more_inputs) {
    const std::string output =
        std::exchange(node.outputs[0], names_.make(node.outputs[0] + suffix));
    more_inputs.insert(more_inputs.begin(), node.outputs[0]);
    add(op, std::move(more_inputs), output);
  }

  // Its integer AveragePool takes no `dilations`, its integer Softmax is approximate, and it aborts
  // when it carries a quantizer forward to a tensor that a sub-graph reads.
  bool must_not_see_quantizer(const Node& node) const {
    if (node.op == "AveragePool") return is_dilated(node);
    const std::string& output = node.outputs[0];
    if (node.op == "Softmax") return !index_.uses(output).empty();
    return only_moves_values(node) &&
           std::ranges::any_of(index_.uses(output), [&](const GraphIndex::Use& use) {
             return !runs_in(*use.node, index_.scope(output));
           });
  }

  bool runs_in(const Node& node, const Graph* graph) const {
    return std::ranges::any_of(
        node.outputs, [&](const std::string& output) { return index_.scope(output) == graph; });
  }

  // Its integer Gemm adds only an int32 bias.
  bool has_float_addend(const Node& node) const {
    if (node.op != "Gemm" || node.input(2).empty() || node.real("beta", 1) != 1) return false;
    const Node* source = index_.producer(node.inputs[2]);
    const Tensor* codes =
        has_op(source, "DequantizeLinear") ? index_.constant(source->inputs[0]) : nullptr;
    return codes == nullptr || codes->dtype() != DType::kInt32;
  }

  // A product runs in integers if a quantizer is its only reader, or is none of its readers. A Relu
  // or Clip must lead to a quantizer; and a MatMul and an Add become a float Gemm, if sizes allow.
  bool readers_prevent_fusion(const Node& product) const {
    const std::string& output = product.outputs[0];
    const Node* reader = index_.sole_consumer(output);
    if (reader == nullptr) {
      return std::ranges::any_of(index_.uses(output), [](const GraphIndex::Use& use) {
        return use.node->op == "QuantizeLinear" || is_clamp(*use.node);
      });
    }
    if (reader != nullptr && is_clamp(*reader)) {
      const std::string& clamped = reader->outputs[0];
      return !index_.uses(clamped).empty() &&
             !(clamp_bounds(*reader, index_) &&
               has_op(index_.sole_consumer(clamped), "QuantizeLinear"));
    }
    const std::optional<Shape> shape = known_shape(model_, output);
    return product.op == "MatMul" && reader->op == "Add" && shape &&
           known_shape(model_, product.inputs[1]).value_or(Shape(2)).size() == 2 &&
           (shape->size() == 2 || std::ranges::none_of(*shape, [](int64_t n) { return n < 0; }));
  }

  const Model& model_;
  const Graph original_;
  const GraphIndex index_;
  NameMaker names_;
  std::unordered_set<std::string> dequantized_;  // and the copies that it carries quantizers to
  std::vector<Node> added_;
};

}  // namespace

void guard_against_optimizer(Model& model) {
  fuse_product_biases(model);
  Guard guard(model);
  for_each_graph(model.graph, [&](Graph& graph) { guard.edit(graph); });
  sort_nodes(model.graph);
  remove_unused(model);
}

}  // namespace wring
