#include "core/runtime/preparation.h"

#include <algorithm>
#include <unordered_map>

#include "core/files/onnx.h"
#include "core/graph/index.h"
#include "core/runtime/fused.h"
#include "core/runtime/registry.h"
#include "core/runtime/value.h"

namespace wring {
namespace {

// ONNX's definitions nest three deep at most; this only stops one that names itself.
constexpr int kDeepestFunction = 8;

// Where ONNX first defines its old activations, such as Selu. It uses element-wise operators, which
// mean the same in every opset.
constexpr int64_t kActivationsOpset = 18;

bool defines_any(const Graph& graph, const NameSet& names) {
  bool found = false;
  for_each_graph(graph, [&](const Graph& inner) {
    for (const std::string& name : inner.inputs) found |= names.contains(name);
    for (const Node& node : inner.nodes) {
      for (const std::string& name : node.outputs) found |= names.contains(name);
    }
  });
  return found;
}

void prune(Graph& graph, const NameSet& kept, NameSet& needed) {
  needed.insert(graph.outputs.begin(), graph.outputs.end());
  std::vector<Node> remaining;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto is_needed = [&](const std::string& name) {
      return !name.empty() && needed.contains(name);
    };
    const auto holds_kept = [&](const Graph& inner) { return defines_any(inner, kept); };
    if (std::ranges::none_of(node->outputs, is_needed) &&
        std::ranges::none_of(node->subgraphs, holds_kept)) {
      continue;
    }
    needed.insert(node->inputs.begin(), node->inputs.end());
    for (Graph& inner : node->subgraphs) prune(inner, kept, needed);
    remaining.push_back(std::move(*node));
  }
  std::ranges::reverse(remaining);
  graph.nodes = std::move(remaining);
}

bool lacks_kernel(const Node& node) {
  return find_operator(node) == nullptr && find_value_operator(node) == nullptr;
}

// Gives everything inside the definition of `owner` a name that is unique in the model.
void rename_interior(Graph& body, const Node& owner, NameMaker& names) {
  std::unordered_map<std::string, std::string> renamed = {{"", ""}};
  for (const std::string& name : owner.inputs) renamed[name] = name;
  for (const std::string& name : owner.outputs) renamed[name] = name;
  const auto rename = [&](std::string& name) {
    const auto [entry, is_new] = renamed.try_emplace(name);
    if (is_new) entry->second = names.make(owner.name + "/" + name);
    name = entry->second;
  };
  for_each_graph(body, [&](Graph& graph) {
    std::ranges::for_each(graph.inputs, rename);
    std::ranges::for_each(graph.outputs, rename);
    NamedTensors constants;
    for (auto& [old_name, value] : graph.constants) {
      std::string name = old_name;
      rename(name);
      constants[name] = std::move(value);
    }
    graph.constants = std::move(constants);
    for (Node& node : graph.nodes) {
      node.name = names.make(owner.name + "/" + node.op);
      std::ranges::for_each(node.inputs, rename);
      std::ranges::for_each(node.outputs, rename);
    }
  });
}

std::optional<Graph> find_definition(const Model& model, const GraphIndex& index,
                                     const Node& node) {
  std::vector<std::optional<TensorType>> types;
  for (const std::string& name : node.inputs) {
    std::optional<TensorType>& type = types.emplace_back(type_of(model, name));
    if (const Tensor* constant = index.constant(name)) {
      type = TensorType{constant->dtype(), std::vector<Dimension>()};
      for (int64_t size : constant->shape()) type->shape->push_back({size});
    }
  }
  std::optional<Graph> body = function_body(node, model.opset, types);
  if (!body && model.opset < kActivationsOpset)
    body = function_body(node, kActivationsOpset, types);
  return body;
}

// Definitions by the name of the node that each replaces.
std::unordered_map<std::string, Graph> find_definitions(const Model& model) {
  const GraphIndex index(model.graph);
  NameMaker names(model.graph);
  std::unordered_map<std::string, Graph> definitions;
  for_each_node(model.graph, [&](const Node& node) {
    if (!lacks_kernel(node)) return;
    if (std::optional<Graph> body = find_definition(model, index, node)) {
      rename_interior(*body, node, names);
      definitions[node.name] = *std::move(body);
    }
  });
  return definitions;
}

bool lacks_any_kernel(const Graph& graph) {
  bool found = false;
  for_each_node(graph, [&](const Node& node) { found |= lacks_kernel(node); });
  return found;
}

}  // namespace

void prune(Graph& graph, const NameSet& kept) {
  NameSet needed = kept;
  prune(graph, kept, needed);
}

void splice(Graph& graph, std::unordered_map<std::string, Graph>& definitions) {
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    const auto found = definitions.find(node.name);
    if (found == definitions.end()) {
      for (Graph& inner : node.subgraphs) splice(inner, definitions);
      nodes.push_back(std::move(node));
    } else {
      graph.constants.merge(found->second.constants);
      std::ranges::move(found->second.nodes, std::back_inserter(nodes));
    }
  }
  graph.nodes = std::move(nodes);
}

void expand_functions(Model& model) {
  expand_fused_nodes(model);
  for (int depth = 0; depth < kDeepestFunction && lacks_any_kernel(model.graph); ++depth) {
    // A definition may depend on the types of its inputs, which the last round may have made.
    if (depth > 0) infer_types(model);
    auto definitions = find_definitions(model);
    if (definitions.empty()) return;
    splice(model.graph, definitions);
  }
}

}  // namespace wring
