#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/graph/graph.h"

// A recipe's patterns, resolved against the model as the user knows it. The answers go by node
// name, so they still hold once that model has been simplified.
namespace wring {

// A name or pattern that the user wrote, and where, for the message if it matches nothing.
struct Mention {
  std::string text;
  std::string where;
};

// An entry of a step's `overrides`.
template <typename LayerKeys>
struct OverrideOf {
  std::vector<Mention> patterns;
  LayerKeys settings;
};

// The names of the nodes that match, at any depth. Throws InputError if none does.
std::vector<std::string> matching_nodes(const Graph& graph, const Mention& pattern);

bool matches_any(const std::vector<Mention>& patterns, const std::string& name);

// The nodes that a step is to leave alone.
class Exclusions {
 public:
  // Those that match `patterns`, and all that depend on the tensors `after`. Throws InputError for
  // a pattern or tensor that the graph lacks.
  Exclusions(const Graph& graph, const std::vector<Mention>& patterns,
             const std::vector<Mention>& after);

  void exclude(const std::string& node, const std::string& reason) { reasons_[node] = reason; }

  // Why the node is left alone, or "".
  std::string exclusion(const Node& node) const;

 private:
  void exclude_downstream(const Graph& graph, const Mention& tensor);

  std::unordered_map<std::string, std::string> reasons_;
};

// Those, and the settings of every other node.
template <typename LayerKeys>
class Selection : public Exclusions {
 public:
  // `options` has a step's `settings`, `overrides`, `exclude` and `exclude_after`.
  template <typename Options>
  Selection(const Model& model, const Options& options)
      : Exclusions(model.graph, options.exclude, options.exclude_after),
        default_settings_(options.settings) {
    for_each_node(model.graph, [&](const Node& node) { original_ops_[node.name] = node.op; });
    for (const OverrideOf<LayerKeys>& entry : options.overrides) {
      for (const Mention& pattern : entry.patterns) {
        for (const std::string& name : matching_nodes(model.graph, pattern)) {
          overridden_[name] = entry.settings;
        }
      }
    }
  }

  bool is_overridden(const Node& node) const { return overridden_.contains(node.name); }

  // Those of the last override that matches, or else the step's.
  const LayerKeys& settings(const Node& node) const {
    return is_overridden(node) ? overridden_.at(node.name) : default_settings_;
  }

  // The operator that the node had at first: a MatMul with a bias may since have become a Gemm.
  const std::string& original_op(const Node& node) const {
    const auto found = original_ops_.find(node.name);
    return found == original_ops_.end() ? node.op : found->second;
  }

 private:
  LayerKeys default_settings_;
  std::unordered_map<std::string, LayerKeys> overridden_;
  std::unordered_map<std::string, std::string> original_ops_;
};

// Which of the overrides gives the node its settings: the last that matches, if any does.
template <typename LayerKeys>
std::optional<size_t> deciding_override(const std::string& node,
                                        const std::vector<OverrideOf<LayerKeys>>& overrides) {
  for (size_t entry = overrides.size(); entry-- > 0;) {
    if (matches_any(overrides[entry].patterns, node)) return entry;
  }
  return std::nullopt;
}

}  // namespace wring
