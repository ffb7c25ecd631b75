#pragma once

#include "core/graph/graph.h"

namespace wring {

// Turns each GlobalAveragePool of a known rank into a ReduceMean. Paddle's passes leave that float,
// where they would round a pool's small result by the scale of its input.
void write_global_pools_as_means(Model& model);

}  // namespace wring
