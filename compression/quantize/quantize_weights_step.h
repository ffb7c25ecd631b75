#pragma once

#include "compression/step.h"

namespace wring {

// Quantizes layers' weights, and leaves their activations float.
std::unique_ptr<Step> make_quantize_weights_step(const Settings& settings, const Target& target);

}  // namespace wring
