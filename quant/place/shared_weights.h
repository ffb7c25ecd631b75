#pragma once

#include "core/graph/graph.h"

namespace wring {

// Whether it is one of the nodes that exporters put between a constant and its layer.
bool only_rearranges(const Node& node);

// Makes the nodes that reach one constant through equal runs of those read one tensor, so that
// folding the runs leaves no copies of a shared weight.
void merge_shared_weights(Model& model);

}  // namespace wring
