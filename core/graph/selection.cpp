#include "core/graph/selection.h"

#include <algorithm>
#include <unordered_set>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/graph/downstream.h"

namespace wring {
namespace {

std::vector<std::string> tensor_names(const Graph& root) {
  std::vector<std::string> names;
  for_each_graph(root, [&](const Graph& graph) {
    names.insert(names.end(), graph.inputs.begin(), graph.inputs.end());
    for (const Node& node : graph.nodes) {
      names.insert(names.end(), node.outputs.begin(), node.outputs.end());
    }
  });
  return names;
}

}  // namespace

std::vector<std::string> matching_nodes(const Graph& graph, const Mention& pattern) {
  std::vector<std::string> nodes;
  for_each_node(graph, [&](const Node& node) { nodes.push_back(node.name); });
  // So that a node can be named whatever characters its name has.
  if (std::ranges::find(nodes, pattern.text) != nodes.end()) return {pattern.text};
  std::vector<std::string> matches;
  std::ranges::copy_if(nodes, std::back_inserter(matches),
                       [&](const std::string& name) { return matches_glob(pattern.text, name); });
  if (!matches.empty()) return matches;

  const std::string widened = "*" + pattern.text + "*";
  const bool is_part_of_a_name = std::ranges::any_of(
      nodes, [&](const std::string& name) { return matches_glob(widened, name); });
  throw InputError("{}: '{}' matches no node; {}", pattern.where, pattern.text,
                   is_part_of_a_name
                       ? fmt::format("a pattern must match a whole name, so try '{}'", widened)
                       : suggest(pattern.text, nodes));
}

bool matches_any(const std::vector<Mention>& patterns, const std::string& name) {
  return std::ranges::any_of(
      patterns, [&](const Mention& pattern) { return matches_glob(pattern.text, name); });
}

Exclusions::Exclusions(const Graph& graph, const std::vector<Mention>& patterns,
                       const std::vector<Mention>& after) {
  for (const Mention& pattern : patterns) {
    for (const std::string& name : matching_nodes(graph, pattern)) {
      reasons_.try_emplace(name, fmt::format("excluded by '{}'", pattern.text));
    }
  }
  for (const Mention& tensor : after) exclude_downstream(graph, tensor);
}

std::string Exclusions::exclusion(const Node& node) const {
  const auto found = reasons_.find(node.name);
  return found == reasons_.end() ? "" : found->second;
}

void Exclusions::exclude_downstream(const Graph& graph, const Mention& tensor) {
  const std::vector<std::string> names = tensor_names(graph);
  if (std::ranges::find(names, tensor.text) == names.end()) {
    throw InputError("{}: the model has no tensor called '{}'; {}", tensor.where, tensor.text,
                     suggest(tensor.text, names));
  }
  std::unordered_set<std::string> reached{tensor.text};
  follow(graph, reached, [&](const Node& node) {
    reasons_.try_emplace(node.name, fmt::format("excluded, being after '{}'", tensor.text));
  });
}

}  // namespace wring
