#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "core/graph/graph.h"

// The rewrites that come before planning. They work on the executor's own copy of a model.
namespace wring {

using NameSet = std::unordered_set<std::string>;

// Removes, at any depth, the nodes that neither the outputs nor the `kept` tensors depend on.
void prune(Graph& graph, const NameSet& kept);

// Puts each graph's nodes and constants in place of the node, at any depth, that it is listed
// under.
void splice(Graph& graph, std::unordered_map<std::string, Graph>& definitions);

// Replaces each node that has no kernel by its definition in simpler operators, ONNX's or that of a
// fused operator, if there is one, and so on within that.
void expand_functions(Model& model);

struct FoldingRules {
  NameSet kept;  // tensors whose nodes stay, and constants that stay even if nothing reads them
  std::function<bool(const Node&)> may_fold;
  // For a model that will be saved: values are row-major, and none is far larger than its inputs.
  bool compact = false;
};

// Replaces the nodes whose inputs are all constants by their values, and drops each constant once
// its last reader is gone. A node that fails stays, since it may be in a branch that never runs.
// Unless the rules are compact, one of the main graph that is past a MemoryAllowance throws.
void evaluate_constants(Model& model, const FoldingRules& rules);

}  // namespace wring
