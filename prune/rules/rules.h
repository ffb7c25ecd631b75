#pragma once

#include "prune/flow.h"

namespace wring {

// Of a lane that no constant backs. No dense layer has more inputs, and it costs memory.
constexpr int64_t kLongestLane = int64_t{1} << 21U;

// Carries the lanes of a node's inputs to its outputs. False if it cannot follow this node.
using Rule = bool (*)(Flow& flow);
// By operator. One outside ONNX's own domain goes by "domain.Operator".
using Rules = std::unordered_map<std::string, Rule>;

// One table for each file in this folder.
Rules elementwise_rules();
Rules indexing_rules();
Rules layer_rules();
Rules reshaping_rules();

// The elements of the node's result, if it is integer arithmetic on short vectors.
std::optional<Sizes> evaluate_shape_arithmetic(Flow& flow);

}  // namespace wring
