#pragma once

#include <memory>

#include "core/graph/index.h"
#include "core/runtime/training_node.h"

namespace wring {

// A BatchNormalization of the main graph that normalizes by the statistics of the whole batch,
// padding aside, and keeps running averages of them as PyTorch does. A batch with one value in a
// channel has no variance, and is normalized by those averages. They must be constants that
// nothing else reads.
std::shared_ptr<TrainingNode> make_synchronized_batch_norm(const Node& node,
                                                           const GraphIndex& index);

}  // namespace wring
