#pragma once

#include "compression/step.h"

// `quantize_weights`, `quantize_embeddings` and `quantize`, for a target that takes packed weights.
namespace wring {

std::unique_ptr<Step> make_weight_packing_step(const Settings& settings, const Target& target);
std::unique_ptr<Step> make_table_packing_step(const Settings& settings, const Target& target);
std::unique_ptr<Step> make_activation_packing_step(const Settings& settings, const Target& target);

}  // namespace wring
