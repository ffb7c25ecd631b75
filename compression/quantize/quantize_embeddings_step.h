#pragma once

#include "compression/step.h"

namespace wring {

// The `quantize_embeddings` step: stores the tables behind Gather in 4, 8 or 16 bits.
std::unique_ptr<Step> make_quantize_embeddings_step(const Settings& settings, const Target& target);

}  // namespace wring
