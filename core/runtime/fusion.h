#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/runtime/match.h"
#include "core/runtime/operator.h"

namespace wring {

// An input of a step: a tensor of the model, or a constant that a fusion made.
struct Source {
  std::string name;
  Tensor constant;
};

std::vector<Source> sources(const std::vector<std::string>& names);

// One kernel that gives the output of a match's root, in place of several nodes.
struct Fusion {
  const Node* main_node;  // the one that errors name
  std::vector<Source> inputs;
  Kernel kernel;
};

// The first rule that fits the nodes that end in the match's root.
std::optional<Fusion> fuse(const Match& match);

}  // namespace wring
