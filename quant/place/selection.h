#pragma once

#include <string>
#include <unordered_map>

#include "core/graph/graph.h"
#include "quant/options.h"

namespace wring {

// A recipe's patterns, resolved against the model as the user knows it. The answers go by node
// name, so they still hold once that model has been simplified.
class Selection {
 public:
  // Throws InputError for a pattern or tensor that the model lacks.
  Selection(const Model& model, const QuantizeOptions& options);

  void exclude(const std::string& node, const std::string& reason) { exclusions_[node] = reason; }

  // Why the recipe keeps the node float, or "".
  std::string exclusion(const Node& node) const;
  const LayerSettings& settings(const Node& node) const;
  // The operator that the node had at first: a MatMul with a bias may since have become a Gemm.
  const std::string& original_op(const Node& node) const;

 private:
  void exclude_downstream(const Graph& graph, const Mention& tensor);

  LayerSettings default_settings_;
  std::unordered_map<std::string, LayerSettings> overridden_;
  std::unordered_map<std::string, std::string> exclusions_;
  std::unordered_map<std::string, std::string> original_ops_;
};

// Which of the overrides gives the node its settings: the last that matches, if any does.
std::optional<size_t> deciding_override(const std::string& node, const QuantizeOptions& options);

}  // namespace wring
