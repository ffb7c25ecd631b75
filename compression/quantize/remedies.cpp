#include "compression/quantize/remedies.h"

#include <utility>

namespace wring {
namespace {

template <typename T>
bool change(T& setting, const T& value) {
  return std::exchange(setting, value) != value;
}

template <typename T>
bool change_every_layer(QuantizeOptions& options, T LayerSettings::* setting, const T& value) {
  bool changed = change(options.settings.*setting, value);
  for (Override& entry : options.overrides) changed |= change(entry.settings.*setting, value);
  return changed;
}

bool correct_biases(QuantizeOptions& options) {
  return !options.dynamic && change(options.bias_correction, true);
}

bool clip_weights(QuantizeOptions& options) {
  return change_every_layer(options, &LayerSettings::clip_weights, true);
}

bool smooth(QuantizeOptions& options) {
  return !options.dynamic && change(options.smooth.scope, Smoothing::kLayers);
}

bool equalize(QuantizeOptions& options) {
  return change(options.equalize,
                options.dynamic ? Equalization::kExact : Equalization::kCalibrated);
}

bool measure_calibrators(QuantizeOptions& options) {
  return !options.dynamic &&
         change_every_layer(options, &LayerSettings::calibrator, std::string(kMeasuredCalibrator));
}

}  // namespace

const std::vector<Remedy>& remedies() {
  static const std::vector<Remedy> kRemedies{{"bias_correction", false, correct_biases},
                                             {"clip_weights", false, clip_weights},
                                             {"smooth", false, smooth},
                                             {"equalize", true, equalize},
                                             {"calibrator", true, measure_calibrators}};
  return kRemedies;
}

std::vector<std::string> remedy_names() {
  std::vector<std::string> names;
  for (const Remedy& remedy : remedies()) names.push_back(remedy.name);
  names.insert(names.end(), {"dynamic", "gptq", "adaround"});
  return names;
}

}  // namespace wring
