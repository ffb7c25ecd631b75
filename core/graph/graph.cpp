#include "core/graph/graph.h"

#include <set>

#include "core/base/error.h"

namespace wring {
namespace {

template <typename T>
T attribute_or(const Node& node, const std::string& name, const T& fallback, const char* kind) {
  const auto found = node.attributes.find(name);
  if (found == node.attributes.end()) return fallback;
  if (const T* value = std::get_if<T>(&found->second)) return *value;
  throw InputError("node '{}' ({}): attribute '{}' must be {}", node.name, node.op, name, kind);
}

template <typename GraphType>
void visit_graphs(GraphType& graph, const std::function<void(GraphType&)>& visit) {
  visit(graph);
  for (auto& node : graph.nodes) {
    for (auto& subgraph : node.subgraphs) visit_graphs(subgraph, visit);
  }
}

template <typename GraphType, typename NodeType>
void visit_nodes(GraphType& graph, const std::function<void(NodeType&)>& visit) {
  for (auto& node : graph.nodes) {
    visit(node);
    for (auto& subgraph : node.subgraphs) visit_nodes(subgraph, visit);
  }
}

}  // namespace

const std::string& Node::input(size_t index) const {
  static const std::string absent;
  return index < inputs.size() ? inputs[index] : absent;
}

int64_t Node::integer(const std::string& attribute, int64_t fallback) const {
  return attribute_or(*this, attribute, fallback, "an integer");
}

float Node::real(const std::string& attribute, float fallback) const {
  return attribute_or(*this, attribute, fallback, "a float");
}

std::string Node::text(const std::string& attribute, const std::string& fallback) const {
  return attribute_or(*this, attribute, fallback, "a string");
}

std::vector<int64_t> Node::integers(const std::string& attribute) const {
  return attribute_or(*this, attribute, std::vector<int64_t>{}, "a list of integers");
}

void for_each_graph(Graph& graph, const std::function<void(Graph&)>& visit) {
  visit_graphs(graph, visit);
}

void for_each_graph(const Graph& graph, const std::function<void(const Graph&)>& visit) {
  visit_graphs(graph, visit);
}

void for_each_node(Graph& graph, const std::function<void(Node&)>& visit) {
  visit_nodes(graph, visit);
}

void for_each_node(const Graph& graph, const std::function<void(const Node&)>& visit) {
  visit_nodes(graph, visit);
}

std::vector<std::string> captured_inputs(const Node& node) {
  std::set<std::string> read;
  std::vector<std::string> defined{""};
  for (const Graph& subgraph : node.subgraphs) {
    for_each_graph(subgraph, [&](const Graph& graph) {
      read.insert(graph.outputs.begin(), graph.outputs.end());
      defined.insert(defined.end(), graph.inputs.begin(), graph.inputs.end());
      for (const auto& [name, value] : graph.constants) defined.push_back(name);
      for (const Node& inner : graph.nodes) {
        read.insert(inner.inputs.begin(), inner.inputs.end());
        defined.insert(defined.end(), inner.outputs.begin(), inner.outputs.end());
      }
    });
  }
  for (const std::string& name : defined) read.erase(name);
  return {read.begin(), read.end()};
}

std::optional<Shape> known_shape(const Model& model, const std::string& tensor) {
  const auto constant = model.graph.constants.find(tensor);
  if (constant != model.graph.constants.end()) return constant->second.shape();
  const auto type = model.types.find(tensor);
  if (type == model.types.end() || !type->second.shape) return std::nullopt;
  Shape shape;
  for (const Dimension& dimension : *type->second.shape) shape.push_back(dimension.size);
  return shape;
}

}  // namespace wring
