#pragma once

#include <functional>
#include <set>
#include <string>
#include <unordered_set>

#include "core/graph/graph.h"

namespace wring {

// Adds to `reached` all that depends on it, and calls `visit` for the nodes on the way.
void follow(const Graph& graph, std::unordered_set<std::string>& reached,
            const std::function<void(const Node&)>& visit);

// The names of the nodes that depend on an output of one of `nodes`, which are the main graph's.
std::set<std::string> nodes_after(const Graph& graph, const std::set<std::string>& nodes);

}  // namespace wring
