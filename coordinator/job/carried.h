#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace wring {

// The nodes of a model that wring cannot run or whose outputs it cannot hold, and all that depend
// on them. Steps work on the rest, whose outputs are the tensors that these nodes read; the nodes
// go into the result as they are.
class CarriedNodes {
 public:
  // Absent if wring can run all of `model`, or nothing that leads to its outputs.
  static std::optional<CarriedNodes> find(const Model& model);

  bool contains(const std::string& node) const;
  // The whole model's outputs that cannot be computed, and the tensors measured in their place.
  const std::vector<std::string>& lost_outputs() const { return part_.graph.outputs; }
  const std::vector<std::string>& stand_ins() const { return stand_ins_; }
  bool keeps_first_output() const { return whole_outputs_[0] == runnable_outputs_[0]; }

  // Each takes the model, whole or not, as steps have left it.
  //
  // Gives it the outputs that can be computed. The carried nodes are there, so that a recipe can
  // name them, but nothing needs them.
  void set_aside(Model& model) const;
  // Gives it its own outputs again.
  void rejoin(Model& model) const;

 private:
  void give_outputs(Model& model, const std::vector<std::string>& outputs) const;

  Model part_;  // the nodes, with constants of their own
  std::vector<std::string> stand_ins_;
  std::vector<std::string> whole_outputs_;
  std::vector<std::string> runnable_outputs_;
  std::map<std::string, TensorType> output_types_;  // of both lists
};

}  // namespace wring
