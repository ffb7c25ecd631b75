#include "core/graph/downstream.h"

#include <algorithm>

namespace wring {

void follow(const Graph& graph, std::unordered_set<std::string>& reached,
            const std::function<void(const Node&)>& visit) {
  const auto any_reached = [&](const std::vector<std::string>& tensors) {
    return std::ranges::any_of(tensors, [&](const std::string& tensor) {
      return !tensor.empty() && reached.contains(tensor);
    });
  };
  for (const Node& node : graph.nodes) {
    const bool reads_it = any_reached(node.inputs);
    bool depends = reads_it;
    for (const Graph& subgraph : node.subgraphs) {
      if (reads_it) reached.insert(subgraph.inputs.begin(), subgraph.inputs.end());
      follow(subgraph, reached, visit);
      depends = depends || any_reached(subgraph.outputs);
    }
    if (!depends) continue;
    reached.insert(node.outputs.begin(), node.outputs.end());
    visit(node);
  }
}

std::set<std::string> nodes_after(const Graph& graph, const std::set<std::string>& nodes) {
  std::unordered_set<std::string> reached;
  for (const Node& node : graph.nodes) {
    if (nodes.contains(node.name)) reached.insert(node.outputs.begin(), node.outputs.end());
  }
  std::set<std::string> after;
  follow(graph, reached, [&](const Node& node) { after.insert(node.name); });
  return after;
}

}  // namespace wring
