#include "compression/train/qat_settings.h"

namespace wring {

QatOptions read_qat_options(const Settings& step, QatOptions options) {
  options.weight_ranges = step["weight_ranges"].choice(options.weight_ranges);
  if (step["window_size"].present()) options.activation_ranges = "range_abs_max";
  if (step["moving_rate"].present()) options.activation_ranges = "moving_average_abs_max";
  options.activation_ranges = step["activation_ranges"].choice(options.activation_ranges);

  const auto applies = [&](const std::string& key, const std::string& method) {
    if (options.activation_ranges == method) return true;
    if (step[key].present()) step[key].fail("this applies only with activation_ranges: " + method);
    return false;
  };
  if (applies("moving_rate", "moving_average_abs_max")) {
    options.moving_rate = step["moving_rate"].real();
  }
  if (applies("window_size", "range_abs_max")) {
    options.window_size = step["window_size"].integer();
  }
  return options;
}

}  // namespace wring
