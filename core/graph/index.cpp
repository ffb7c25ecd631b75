#include "core/graph/index.h"

namespace wring {

GraphIndex::GraphIndex(const Graph& graph) {
  for_each_graph(graph, [&](const Graph& scope) { add_definitions(scope); });
  add_uses(graph);
  entries_.erase("");
}

void GraphIndex::add_definitions(const Graph& graph) {
  for (const std::string& input : graph.inputs) entries_[input].scope = &graph;
  for (const std::string& output : graph.outputs) entries_[output].is_output = true;
  for (const auto& [name, value] : graph.constants) {
    Entry& entry = entries_[name];
    entry.scope = &graph;
    entry.constant = &value;
  }
  for (const Node& node : graph.nodes) {
    for (const std::string& output : node.outputs) {
      Entry& entry = entries_[output];
      entry.scope = &graph;
      entry.producer = &node;
    }
  }
}

void GraphIndex::add_uses(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      Entry& entry = entries_[node.inputs[input]];
      entry.uses.push_back({&node, input});
      if (entry.scope != &graph) entry.is_captured = true;
    }
    for (const Graph& subgraph : node.subgraphs) add_uses(subgraph);
  }
}

const GraphIndex::Entry& GraphIndex::find(const std::string& tensor) const {
  static const Entry unknown;
  const auto found = entries_.find(tensor);
  return found == entries_.end() ? unknown : found->second;
}

const Node* GraphIndex::producer(const std::string& tensor) const { return find(tensor).producer; }

const Tensor* GraphIndex::constant(const std::string& tensor) const {
  return find(tensor).constant;
}

const std::vector<GraphIndex::Use>& GraphIndex::uses(const std::string& tensor) const {
  return find(tensor).uses;
}

bool GraphIndex::is_output(const std::string& tensor) const { return find(tensor).is_output; }

const Node* GraphIndex::sole_consumer(const std::string& tensor) const {
  const Entry& entry = find(tensor);
  if (entry.uses.size() != 1 || entry.is_output || entry.is_captured) return nullptr;
  return entry.uses.front().node;
}

const Graph* GraphIndex::scope(const std::string& tensor) const { return find(tensor).scope; }

NameMaker::NameMaker(const Graph& graph) {
  taken_.insert("");
  for_each_graph(graph, [&](const Graph& scope) {
    taken_.insert(scope.inputs.begin(), scope.inputs.end());
    taken_.insert(scope.outputs.begin(), scope.outputs.end());
    for (const auto& [name, value] : scope.constants) taken_.insert(name);
    for (const Node& node : scope.nodes) {
      taken_.insert(node.name);
      taken_.insert(node.inputs.begin(), node.inputs.end());
      taken_.insert(node.outputs.begin(), node.outputs.end());
    }
  });
}

std::string NameMaker::make(const std::string& wanted) {
  std::string name = wanted;
  while (!taken_.insert(name).second) name = wanted + "_" + std::to_string(++next_number_[wanted]);
  return name;
}

}  // namespace wring
