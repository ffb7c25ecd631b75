#pragma once

#include "core/graph/weight_bytes.h"
#include "core/tensor/allowance.h"

// How much a model may ask for. The limits grow with its weights and inputs, so that they stop a
// small file that expands and never a large model. docs/models.md states them.
namespace wring {

// For all that a model computes before it has any input.
MemoryAllowance allowance_for_constants(int64_t weight_bytes);

// For all that one run holds at a time.
MemoryAllowance allowance_for_run(int64_t weight_bytes, const NamedTensors& inputs);

// Of every Loop and Scan in one run, together.
int64_t most_iterations(const NamedTensors& inputs);

}  // namespace wring
