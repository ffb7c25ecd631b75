#pragma once

#include "compression/step.h"

namespace wring {

// The `prune` step: removes or masks channels and heads, or ends an earlier step's masks.
std::unique_ptr<Step> make_prune_step(const Settings& settings, const Target& target);

}  // namespace wring
