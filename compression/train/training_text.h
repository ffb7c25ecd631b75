#pragma once

#include <cstdint>
#include <memory>

#include "core/data/training_data.h"

namespace wring {

// The first `given_batches` of an epoch of `given`, with the rows of `own`, int64 [sequences,
// positions], spread evenly among them in batches of `own_rows`. Every epoch has the same order,
// and the units are the batches. `given` may be null if it has none, and must outlive the result.
std::unique_ptr<TrainingData> mix_training_text(const TrainingData* given, int64_t given_batches,
                                                const Tensor& own, int64_t own_rows);

}  // namespace wring
