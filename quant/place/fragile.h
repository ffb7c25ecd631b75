#pragma once

#include <string>
#include <unordered_map>

#include "core/graph/index.h"

namespace wring {

// The operators without weights that stay float even in full mode, by node name, with the reason:
// attention scores and masks, spelled-out normalization, dilated pooling, and whatever is not
// between two layers, such as shape arithmetic or a detector's box decoding.
std::unordered_map<std::string, std::string> find_fragile_nodes(const Graph& graph,
                                                                const GraphIndex& index);

}  // namespace wring
