#pragma once

#include "compression/step.h"
#include "quant/post_training.h"

// `rounding: adaround`, the last stage of post-training quantization.
namespace wring {

// Says in each layer's detail how it will be rounded, and returns the passes that will take.
int plan_adaround(QuantizedModel& result, const QuantizeOptions& options);

// A collective. Moves the weights of the layers that ask for it onto their grids, and corrects
// their biases anew. It makes no pass if none asks.
void run_adaround(QuantizedModel& result, const QuantizeOptions& options,
                  const StepContext& context);

}  // namespace wring
