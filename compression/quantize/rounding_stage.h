#pragma once

#include "compression/step.h"
#include "quant/ptq/post_training.h"

// GPTQ and AdaRound, the last stage of post-training quantization.
namespace wring {

// Says in each layer's detail how it will be rounded. Returns the method of each that is solved.
std::vector<RoundingMethod> plan_rounding(QuantizedModel& result, const QuantizeOptions& options);

// What a layer's rounding tries to reproduce.
enum class Aim : uint8_t {
  kFloatModel,  // its output there, so that it makes up for the errors before it
  kOwnOutput,   // what its float weights make of its input, which suits any layers before it
};

// A collective. Moves the weights of the layers that ask for it onto their grids, and corrects
// their biases anew. It makes no pass if none asks.
void run_rounding(QuantizedModel& result, const QuantizeOptions& options,
                  const StepContext& context, Aim aim = Aim::kFloatModel);

// A quick estimate of what run_rounding() would make of `result`: each layer takes its weights and
// bias from `solved`, if it has the same grid there. That was solved for Aim::kOwnOutput.
void borrow_rounding(QuantizedModel& result, const QuantizeOptions& options, const Model& solved);

}  // namespace wring
