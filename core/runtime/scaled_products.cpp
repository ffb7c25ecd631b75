#include "core/runtime/scaled_products.h"

#include <utility>

#include "core/files/onnx.h"
#include "core/graph/index.h"
#include "core/runtime/preparation.h"
#include "core/runtime/simplify/passes.h"

namespace wring {
namespace {

class ScaledProducts {
 public:
  explicit ScaledProducts(const Model& model) : model_(model), index_(model.graph) {}

  // The MatMulInteger whose sums `last` scales, if it has one scale and zero point for its data,
  // and constant weights with one in all or one for each column.
  const Node* product_of(const Node& last) const {
    const Node* cast = is_op(last, "Mul") ? made_by(last.input(0), "Cast") : nullptr;
    const Node* product = cast != nullptr ? made_by(cast->input(0), "MatMulInteger") : nullptr;
    const Node* scales = product != nullptr ? made_by(last.input(1), "Mul") : nullptr;
    if (scales == nullptr || cast->integer("to", 0) != dtype_to_onnx(DType::kFloat32))
      return nullptr;
    const auto weights = known_shape(model_, product->input(1));
    const auto grid = known_shape(model_, scales->input(1));
    const bool fits = weights && weights->size() == 2 && grid &&
                      (grid->empty() || *grid == Shape{weights->back()}) &&
                      known_shape(model_, product->input(3)) == grid &&
                      is_scalar(scales->input(0)) && is_scalar(product->input(2));
    return fits ? product : nullptr;
  }

  Graph dequantized(const Node& last, const Node& product, NameMaker& names) const {
    const Node& scales = *index_.producer(last.input(1));
    Graph graph;
    Node floats{product.name, "MatMul", {}, last.outputs};
    for (const size_t operand : {0, 1}) {
      const std::string name = names.make(product.input(operand) + "/dequantized");
      graph.nodes.push_back(
          {name,
           "DequantizeLinear",
           {product.input(operand), scales.input(operand), product.input(operand + 2)},
           {name}});
      floats.inputs.push_back(name);
    }
    graph.nodes.push_back(std::move(floats));
    return graph;
  }

 private:
  const Node* made_by(const std::string& tensor, std::string_view op) const {
    const Node* node = index_.producer(tensor);
    return node != nullptr && is_op(*node, op) ? node : nullptr;
  }

  // Types are not brought up to date by lowering, so the makers of scalars are known too.
  bool is_scalar(const std::string& tensor) const {
    if (const Node* node = made_by(tensor, "DequantizeLinear")) return is_scalar(node->input(0));
    if (const Node* node = made_by(tensor, "DynamicQuantizeLinear"))
      return tensor != node->outputs[0];
    return known_shape(model_, tensor) == Shape();
  }

  const Model& model_;
  GraphIndex index_;
};

}  // namespace

void dequantize_scaled_products(Model& model) {
  bool has_any = false;
  for_each_node(model.graph, [&](const Node& node) { has_any |= is_op(node, "MatMulInteger"); });
  if (!has_any) return;
  const ScaledProducts finder(model);
  NameMaker names(model.graph);
  std::unordered_map<std::string, Graph> replacements;
  for_each_node(std::as_const(model.graph), [&](const Node& node) {
    const Node* product = finder.product_of(node);
    if (product == nullptr || replacements.contains(product->name)) return;
    replacements[node.name] = finder.dequantized(node, *product, names);
    Node& exact = replacements[product->name].nodes.emplace_back(*product);
    exact.name = names.make(product->name + "/exact");
  });
  splice(model.graph, replacements);
}

}  // namespace wring
