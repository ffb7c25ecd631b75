#pragma once

#include <functional>
#include <string>

#include "core/files/language/architecture.h"
#include "core/files/language/graph_writer.h"

namespace wring::language {

// Writes one of the block's products, and gives its output.
using WriteLayer = std::function<std::string(Part part, const std::string& x, int64_t expert)>;

// A block's feed-forward half, from its normalized input. With experts, that is [tokens, width].
std::string write_feed_forward(const GraphWriter& top, const Architecture& model, int64_t block,
                               const std::string& x, const WriteLayer& write_layer);

}  // namespace wring::language
