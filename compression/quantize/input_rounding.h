#pragma once

#include "compression/step.h"
#include "quant/round/weight_only.h"

namespace wring {

// By default ONNX Runtime rounds the input of each product whose weights alone are quantized. For a
// target that does so, this spares the layers where that would harm the outputs: by measuring, or
// without calibration data and for a language model, by the graph alone. Where it measures, for any
// target, it records each layer's effect on the outputs.
//
// A collective. `model` is `floats` with the plan's layers quantized, and `outcome` has those.
void spare_sensitive_inputs(const Model& floats, Model& model, const WeightOnlyPlan& plan,
                            const StepContext& context, StepOutcome& outcome);

}  // namespace wring
