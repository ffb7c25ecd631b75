#pragma once

#include "core/settings/settings.h"
#include "quant/qat/training.h"

namespace wring {

// Reads `weight_ranges`, `activation_ranges`, `moving_rate` and `window_size` from a step's keys.
// Those that are absent keep their values in `options`, except that a method's own key chooses it.
QatOptions read_qat_options(const Settings& step, QatOptions options);

}  // namespace wring
