#pragma once

#include "core/base/arithmetic.h"
#include "core/graph/graph.h"

namespace wring {

// Of the constants, at any depth, as a file stores them.
inline int64_t weight_bytes(const Model& model) {
  int64_t bytes = 0;
  for_each_graph(model.graph, [&](const Graph& graph) {
    for (const auto& [name, constant] : graph.constants) {
      bytes += divide_up(constant.byte_count(), is_four_bits(constant.dtype()) ? 2 : 1);
    }
  });
  return bytes;
}

}  // namespace wring
