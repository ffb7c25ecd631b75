#pragma once

#include "coordinator/verdict/trial.h"

namespace wring {

// Throws InputError if nothing can be learnt or measured from `data`: an input that is never a
// number, samples that are all blank or mostly NaN, or a model that gives no number for any. Of
// ordinary data it reads a few batches at most.
void require_usable_samples(const Model& model, Device& device, const Dataset& data,
                            const Trial& trial);

}  // namespace wring
