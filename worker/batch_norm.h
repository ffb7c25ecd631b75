#pragma once

#include <memory>

#include "core/graph/index.h"
#include "core/runtime/training_node.h"

namespace wring {

// A BatchNormalization of the main graph that normalizes by the statistics of all ranks' samples,
// and keeps running averages of them as PyTorch does. Its running mean and variance must be
// constants that nothing else reads.
std::shared_ptr<TrainingNode> make_synchronized_batch_norm(const Node& node,
                                                           const GraphIndex& index);

}  // namespace wring
