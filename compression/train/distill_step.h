#pragma once

#include "compression/step.h"

namespace wring {

// The `distill` step: trains the model to imitate its teachers.
std::unique_ptr<Step> make_distill_step(const Settings& settings, const Target& target);

}  // namespace wring
