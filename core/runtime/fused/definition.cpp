#include "core/runtime/fused/definition.h"

#include <algorithm>
#include <utility>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/runtime/fused.h"
#include "core/runtime/preparation.h"
#include "core/runtime/value.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using NodeTest = std::function<bool(const Node&)>;

std::optional<Graph> try_definition(const Node& node, const Model& model, NameMaker& names) {
  NodeReader reader(node, model.opset);
  Definition definition(node, model, names);
  try {
    find_fused_operator(node)->define(reader, definition);
  } catch (const InputError&) {  // it is reported if the node has to run
    return std::nullopt;
  }
  if (!reader.unread_attributes().empty()) return std::nullopt;
  return std::move(definition).finish();
}

// Returns whether it replaced any.
bool replace_fused_nodes(Model& model, const NodeTest& is_chosen) {
  std::optional<NameMaker> names;
  std::unordered_map<std::string, Graph> definitions;
  for_each_node(std::as_const(model.graph), [&](const Node& node) {
    if (find_fused_operator(node) == nullptr || !is_chosen(node)) return;
    if (!names) names.emplace(model.graph);
    if (auto body = try_definition(node, model, *names)) definitions[node.name] = *std::move(body);
  });
  if (definitions.empty()) return false;
  splice(model.graph, definitions);
  return true;
}

}  // namespace

std::string Definition::output(size_t index) const {
  return index < fused_.outputs.size() ? fused_.outputs[index] : "";
}

void Definition::expect(const std::vector<size_t>& needed, size_t most_inputs,
                        size_t most_outputs) const {
  for (const size_t index : needed) {
    if (input(index).empty()) throw InputError("input {} is missing", index);
  }
  if (output(0).empty()) throw InputError("output 0 is missing");
  for (size_t index = most_inputs; index < fused_.inputs.size(); ++index) {
    if (!input(index).empty()) throw InputError("input {} is not supported", index);
  }
  for (size_t index = most_outputs; index < fused_.outputs.size(); ++index) {
    if (!output(index).empty()) throw InputError("output {} is not supported", index);
  }
}

std::optional<std::vector<Dimension>> Definition::input_shape(size_t index) const {
  return type_of(model_, input(index)).value_or(TensorType()).shape;
}

std::optional<DType> Definition::input_dtype(size_t index) const {
  const std::optional<TensorType> type = type_of(model_, input(index));
  return type ? std::optional(type->dtype) : std::nullopt;
}

std::string Definition::add(const std::string& op, Names inputs, Attributes attributes) {
  while (inputs.back().empty()) inputs.pop_back();
  std::string name = fresh(op);
  graph_.nodes.push_back({name, op, std::move(inputs), {name}, std::move(attributes)});
  return name;
}

std::string Definition::add_main(const std::string& op, Names inputs, Attributes attributes) {
  std::string result = add(op, std::move(inputs), std::move(attributes));
  last().name = fused_.name;
  return result;
}

std::string Definition::plus(const std::string& x, const std::string& addend) {
  return addend.empty() ? x : add("Add", {x, addend});
}

std::string Definition::constant(const Tensor& value) {
  std::string name = fresh("constant");
  (graph_.constants[name] = value).freeze();
  return name;
}

std::string Definition::number(float value) {
  return constant(cast(Tensor::scalar(value), input_dtype(0).value_or(DType::kFloat32)));
}

std::string cast_to(Definition& body, const std::string& x, DType dtype) {
  return body.add("Cast", {x}, {{"to", dtype_to_onnx(dtype)}});
}

void expand_fused_nodes(Model& model) {
  // A definition may hold a simpler fused operator.
  while (replace_fused_nodes(model, [](const Node& /*node*/) { return true; })) {
  }
}

void expose_fused_layers(Model& model) {
  const GraphIndex index(model.graph);
  // Weights may be behind a Cast or a DequantizeLinear.
  const auto is_fixed = [&](const std::string& tensor) {
    const Node* producer = index.producer(tensor);
    return index.constant(producer != nullptr ? producer->input(0) : tensor) != nullptr;
  };
  const auto hides_weights = [&](const Node& node) {
    return std::ranges::any_of(find_fused_operator(node)->weight_inputs,
                               [&](size_t input) { return is_fixed(node.input(input)); });
  };
  if (!replace_fused_nodes(model, hides_weights)) return;
  remove_unused(model);
  infer_types(model);
}

bool read_fused_node(NodeReader& node) {
  const FusedOperator* fused = find_fused_operator(node.node());
  if (fused == nullptr) return false;
  const Model no_types;
  NameMaker names(no_types.graph);
  Definition unused(node.node(), no_types, names);
  fused->define(node, unused);
  return true;
}

}  // namespace wring
