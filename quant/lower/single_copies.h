#pragma once

#include <set>
#include <string>

#include "core/graph/graph.h"

namespace wring {

// The constants that must stay as they are laid out: those that a DequantizeLinear reads by now,
// and the tables that are yet to be written.
std::set<std::string> find_settled_constants(const Model& model);

// Keeps one of each set of sizeable constants that are equal, or are each other's transpose. The
// others' readers reach it directly, or through a node that a runtime folds as it loads.
void keep_single_copies(Model& model, const std::set<std::string>& settled);

}  // namespace wring
