#pragma once

#include <vector>

#include "core/runtime/operator.h"

namespace wring {

// A number for each axis of an Einsum's operands and result. Axes that are one have the same.
struct EinsumLabels {
  std::vector<std::vector<int64_t>> operands;
  std::vector<int64_t> result;
};

// Throws InputError unless the node's equation fits operands of these `ranks`.
EinsumLabels einsum_labels(NodeReader& node, const std::vector<int64_t>& ranks);

}  // namespace wring
