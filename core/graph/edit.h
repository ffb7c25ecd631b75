#pragma once

#include <string>
#include <unordered_map>

#include "core/graph/graph.h"

namespace wring {

// Makes every node, at any depth, read replacements[name] instead of name; chains are followed.
// The outputs of graphs keep their names.
void redirect_inputs(Graph& graph,
                     const std::unordered_map<std::string, std::string>& replacements);

// Gives the named constants, at any depth, new values, which are frozen and row-major.
void replace_constants(Model& model, const NamedTensors& replacements);

// Removes, at any depth, the nodes, constants and types that no output depends on. Inputs stay.
void remove_unused(Model& model);

// What computes `outputs`, which are float32 tensors of the main graph, and nothing else.
Model with_outputs(Model model, const std::vector<std::string>& outputs);

// Puts the nodes of every graph in execution order, moving as few as it can. After it, new nodes
// may simply have been appended. Throws InputError on a cycle.
void sort_nodes(Graph& graph);

}  // namespace wring
