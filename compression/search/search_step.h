#pragma once

#include "compression/step.h"

namespace wring {

std::unique_ptr<Step> make_search_step(const Settings& settings, const Target& target);

}  // namespace wring
