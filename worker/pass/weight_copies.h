#pragma once

#include "core/data/dataset.h"
#include "core/runtime/executor.h"

namespace wring {

// For a pass of `model` over all of `data`. Copies of the weights are kept if they save time,
// unless they would take much memory to save little, or more than a small machine has. A language
// model keeps none, so that its memory does not follow its depth.
WeightCopies choose_copies(const Model& model, const Dataset& data);

}  // namespace wring
