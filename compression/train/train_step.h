#pragma once

#include "compression/step.h"

namespace wring {

// The `train` step: training against labels, which is quantization-aware if the model is quantized.
std::unique_ptr<Step> make_train_step(const Settings& settings, const Target& target);

}  // namespace wring
