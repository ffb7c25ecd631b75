#pragma once

#include "compression/step.h"

namespace wring {

// By node, as a budget counts them. Dynamic axes are those of the first batch of `data`, or else of
// an assumed size.
std::map<std::string, int64_t> multiply_adds_on(const Model& model, const Dataset* data);

// The `prune` step: removes or masks channels and heads, or ends an earlier step's masks.
std::unique_ptr<Step> make_prune_step(const Settings& settings, const Target& target);

}  // namespace wring
