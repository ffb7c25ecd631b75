#pragma once

#include "compression/forecast.h"
#include "worker/pass/pass.h"

namespace wring {

// A collective: how long the work would take. All threads time themselves at once, for about half a
// second, since they may share cores.
double seconds_for(const Forecast& work, const Pass& pass);

}  // namespace wring
