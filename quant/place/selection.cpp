#include "quant/place/selection.h"

#include <algorithm>
#include <unordered_set>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/graph/downstream.h"

namespace wring {
namespace {

std::vector<std::string> matching(const Mention& pattern, const std::vector<std::string>& nodes) {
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

Selection::Selection(const Model& model, const QuantizeOptions& options)
    : default_settings_(options.settings) {
  std::vector<std::string> nodes;
  for_each_node(model.graph, [&](const Node& node) {
    nodes.push_back(node.name);
    original_ops_[node.name] = node.op;
  });
  for (const Mention& pattern : options.exclude) {
    for (const std::string& name : matching(pattern, nodes)) {
      exclusions_.try_emplace(name, fmt::format("excluded by '{}'", pattern.text));
    }
  }
  for (const Mention& tensor : options.exclude_after) exclude_downstream(model.graph, tensor);
  for (const Override& entry : options.overrides) {
    for (const Mention& pattern : entry.patterns) {
      for (const std::string& name : matching(pattern, nodes)) overridden_[name] = entry.settings;
    }
  }
}

std::string Selection::exclusion(const Node& node) const {
  const auto found = exclusions_.find(node.name);
  return found == exclusions_.end() ? "" : found->second;
}

const LayerSettings& Selection::settings(const Node& node) const {
  const auto found = overridden_.find(node.name);
  return found == overridden_.end() ? default_settings_ : found->second;
}

const std::string& Selection::original_op(const Node& node) const {
  const auto found = original_ops_.find(node.name);
  return found == original_ops_.end() ? node.op : found->second;
}

void Selection::exclude_downstream(const Graph& graph, const Mention& tensor) {
  const std::vector<std::string> names = tensor_names(graph);
  if (std::ranges::find(names, tensor.text) == names.end()) {
    throw InputError("{}: the model has no tensor called '{}'; {}", tensor.where, tensor.text,
                     suggest(tensor.text, names));
  }
  std::unordered_set<std::string> reached{tensor.text};
  follow(graph, reached, [&](const Node& node) {
    exclusions_.try_emplace(node.name, fmt::format("excluded, being after '{}'", tensor.text));
  });
}

std::optional<size_t> deciding_override(const std::string& node, const QuantizeOptions& options) {
  const auto names_it = [&](const Mention& pattern) { return matches_glob(pattern.text, node); };
  for (size_t entry = options.overrides.size(); entry-- > 0;) {
    if (std::ranges::any_of(options.overrides[entry].patterns, names_it)) return entry;
  }
  return std::nullopt;
}

}  // namespace wring
