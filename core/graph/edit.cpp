#include "core/graph/edit.h"

#include <algorithm>
#include <unordered_set>

#include "core/base/error.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

using Replacements = std::unordered_map<std::string, std::string>;
using Names = std::unordered_set<std::string>;

// Shortens the chain that it follows, so that many look-ups stay linear.
std::string end_of_chain(Replacements& replacements, std::string name) {
  std::vector<std::string*> links;
  for (auto link = replacements.find(name); link != replacements.end() && link->second != name;
       link = replacements.find(name)) {
    if (links.size() > replacements.size()) throw Error("the replacements of '{}' loop", name);
    links.push_back(&link->second);
    name = link->second;
  }
  for (std::string* link : links) *link = name;
  return name;
}

void keep_needed(Graph& graph, Names& needed) {
  needed.insert(graph.outputs.begin(), graph.outputs.end());
  std::vector<Node> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto is_needed = [&](const std::string& name) {
      return !name.empty() && needed.contains(name);
    };
    if (std::ranges::none_of(node->outputs, is_needed)) continue;
    needed.insert(node->inputs.begin(), node->inputs.end());
    needed.insert(node->outputs.begin(), node->outputs.end());
    for (Graph& subgraph : node->subgraphs) keep_needed(subgraph, needed);
    kept.push_back(std::move(*node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
  needed.insert(graph.inputs.begin(), graph.inputs.end());
  std::erase_if(graph.constants, [&](const auto& entry) { return !needed.contains(entry.first); });
}

// For each node, the positions of the nodes that it waits for, last first.
std::vector<std::vector<size_t>> find_dependencies(const Graph& graph) {
  std::unordered_map<std::string, size_t> producers;
  for (size_t position = 0; position < graph.nodes.size(); ++position) {
    for (const std::string& output : graph.nodes[position].outputs) producers[output] = position;
  }
  producers.erase("");
  std::vector<std::vector<size_t>> dependencies;
  for (const Node& node : graph.nodes) {
    std::vector<std::string> read = captured_inputs(node);
    read.insert(read.end(), node.inputs.begin(), node.inputs.end());
    std::vector<size_t>& positions = dependencies.emplace_back();
    for (const std::string& name : read) {
      const auto producer = producers.find(name);
      if (producer != producers.end()) positions.push_back(producer->second);
    }
    std::ranges::sort(positions, std::greater{});
  }
  return dependencies;
}

// Depth first, with its own stack since a chain of nodes can be very long.
void sort_one_graph(Graph& graph) {
  enum class State : uint8_t { kUnseen, kWaiting, kPlaced };
  std::vector<std::vector<size_t>> dependencies = find_dependencies(graph);
  std::vector<State> states(graph.nodes.size(), State::kUnseen);
  std::vector<size_t> order;
  std::vector<size_t> waiting;
  const auto visit = [&](size_t position) {
    if (states[position] == State::kWaiting) {
      throw InputError("node '{}' depends on its own output; a graph must have no cycle",
                       graph.nodes[position].name);
    }
    if (states[position] == State::kPlaced) return;
    states[position] = State::kWaiting;
    waiting.push_back(position);
  };
  for (size_t first = 0; first < graph.nodes.size(); ++first) {
    visit(first);
    while (!waiting.empty()) {
      std::vector<size_t>& remaining = dependencies[waiting.back()];
      if (remaining.empty()) {
        states[waiting.back()] = State::kPlaced;
        order.push_back(waiting.back());
        waiting.pop_back();
      } else {
        visit(remaining.back());
        remaining.pop_back();
      }
    }
  }
  std::vector<Node> sorted;
  sorted.reserve(order.size());
  for (const size_t position : order) sorted.push_back(std::move(graph.nodes[position]));
  graph.nodes = std::move(sorted);
}

}  // namespace

void redirect_inputs(Graph& graph, const Replacements& replacements) {
  Replacements chains = replacements;
  for_each_node(graph, [&](Node& node) {
    for (std::string& input : node.inputs) {
      if (chains.contains(input)) input = end_of_chain(chains, input);
    }
  });
}

void replace_constants(Model& model, const NamedTensors& replacements) {
  for_each_graph(model.graph, [&](Graph& graph) {
    for (auto& [name, value] : graph.constants) {
      const auto replacement = replacements.find(name);
      if (replacement == replacements.end()) continue;
      value = row_major(replacement->second);
      value.freeze();
    }
  });
}

ConstantEditor::ConstantEditor(Model& model) : graph_(model.graph), names_(model.graph) {
  for (Node& node : graph_.nodes) nodes_[node.name] = &node;
}

void ConstantEditor::set(const std::string& constant, const Tensor& values) {
  (graph_.constants[constant] = row_major(values)).freeze();
}

void ConstantEditor::set_input(const std::string& node, size_t input, const Tensor& values) {
  std::vector<std::string>& inputs = nodes_.at(node)->inputs;
  inputs.resize(std::max(inputs.size(), input + 1));
  std::string& name = inputs[input];
  name = names_.make(name.empty() ? node + "/bias" : name + "/solved");
  set(name, values);
}

void remove_unused(Model& model) {
  Names needed;
  keep_needed(model.graph, needed);
  std::erase_if(model.types, [&](const auto& entry) { return !needed.contains(entry.first); });
}

Model with_outputs(Model model, const std::vector<std::string>& outputs) {
  model.graph.outputs = outputs;
  for (const std::string& name : outputs) model.types.try_emplace(name);
  remove_unused(model);
  return model;
}

void sort_nodes(Graph& graph) { for_each_graph(graph, sort_one_graph); }

}  // namespace wring
