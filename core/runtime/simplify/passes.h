#pragma once

#include <string_view>

#include "core/graph/graph.h"

// The steps of simplify. Each is linear in the size of the graph, relies on Model::types being up
// to date, and leaves no unused node behind.
namespace wring {

inline bool is_op(const Node& node, std::string_view op) {
  return node.op == op && node.domain.empty();
}

// Replaces the reading of fixed dimensions by constants. Returns whether it replaced any.
bool fold_fixed_dimensions(Model& model);

// Merges consecutive transposes, and cancels those that only element-wise operators separate.
// What is left of a cancelled transpose is an Identity.
void cancel_transposes(Model& model);

// Folds zero padding, batch norms and per-channel arithmetic into convolutions and products.
void fold_into_layers(Model& model);

}  // namespace wring
