#pragma once

#include "compression/step.h"

namespace wring {

// The `quantize` step: post-training quantization of weights and activations.
std::unique_ptr<Step> make_quantize_step(const Settings& settings, const Target& target);

}  // namespace wring
