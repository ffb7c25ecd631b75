#pragma once

#include <string>
#include <unordered_map>

#include "core/graph/index.h"

namespace wring {

// Makes every node, at any depth, read replacements[name] instead of name; chains are followed.
// The outputs of graphs keep their names.
void redirect_inputs(Graph& graph,
                     const std::unordered_map<std::string, std::string>& replacements);

// Gives the named constants, at any depth, new values, which are frozen and row-major.
void replace_constants(Model& model, const NamedTensors& replacements);

// Changes the main graph's constants one by one, each at a cost that does not grow with the model.
// They become frozen and row-major. While it is in use, no node may be added or removed.
class ConstantEditor {
 public:
  explicit ConstantEditor(Model& model);

  const Tensor& get(const std::string& constant) const { return graph_.constants.at(constant); }
  void set(const std::string& constant, const Tensor& values);
  // Makes the named node read a new constant, so that no other reader is affected.
  void set_input(const std::string& node, size_t input, const Tensor& values);

 private:
  Graph& graph_;
  NameMaker names_;
  std::unordered_map<std::string, Node*> nodes_;
};

// Removes, at any depth, the nodes, constants and types that no output depends on. Inputs stay.
void remove_unused(Model& model);

// What computes `outputs`, which are float32 tensors of the main graph, and nothing else.
Model with_outputs(Model model, const std::vector<std::string>& outputs);

// Puts the nodes of every graph in execution order, moving as few as it can. After it, new nodes
// may simply have been appended. Throws InputError on a cycle.
void sort_nodes(Graph& graph);

}  // namespace wring
