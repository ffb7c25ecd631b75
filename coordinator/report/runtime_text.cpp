#include "coordinator/report/runtime_text.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/text.h"

namespace wring {
namespace {

// Two sessions of one model differ by this factor, and two calls of a tiny one by this many
// seconds.
constexpr double kTimingNoise = 1.05;
constexpr double kCallNoise = 1e-4;
// A batch is run fewer times.
constexpr double kBatchNoise = 1.2;

bool takes_longer(double before, double after, double noise) {
  return after > std::max(before * noise, before + kCallNoise);
}

}  // namespace

std::string runtime_title(const RuntimeAccount& runtime) {
  return "ONNX Runtime " + runtime.version;
}

int64_t count_integer_layers(const RuntimeAccount& runtime) {
  return std::ranges::count_if(runtime.layers, &LayerKernel::is_integer);
}

std::optional<double> speed_up(const RuntimeAccount& runtime) {
  if (!runtime.speeds || !runtime.speeds->baseline) return std::nullopt;
  return runtime.speeds->baseline->latency_seconds / runtime.speeds->compressed.latency_seconds;
}

double speed_up_in_batches(const Speeds& speeds) {
  return speeds.compressed.samples_per_second / speeds.baseline->samples_per_second;
}

bool has_longer_latency(const RuntimeAccount& runtime) {
  return speed_up(runtime) &&
         takes_longer(runtime.speeds->baseline->latency_seconds,
                      runtime.speeds->compressed.latency_seconds, kTimingNoise);
}

bool is_slower(const RuntimeAccount& runtime) {
  if (!speed_up(runtime)) return false;
  const Speeds& speeds = *runtime.speeds;
  const auto rows = static_cast<double>(speeds.batch_size);
  return has_longer_latency(runtime) ||
         takes_longer(rows / speeds.baseline->samples_per_second,
                      rows / speeds.compressed.samples_per_second, kBatchNoise);
}

std::string format_seconds(double seconds) {
  if (seconds < 0.9995e-3) return fmt::format("{:.3g} us", 1e6 * seconds);
  return seconds < 0.9995 ? fmt::format("{:.3g} ms", 1e3 * seconds)
                          : fmt::format("{:.2f} s", seconds);
}

std::string describe_ratio(double speed_up) {
  if (speed_up > kTimingNoise) return fmt::format("{:.1f} times as fast", speed_up);
  if (speed_up < 1 / kTimingNoise) return fmt::format("{:.1f} times slower", 1 / speed_up);
  return "about as fast";
}

std::string describe_source(const RuntimeAccount& runtime) {
  if (!runtime.why_simulated.empty()) {
    return fmt::format("The metrics are simulated{}, since {}.",
                       runtime.speeds ? "" : " and speed is not measured", runtime.why_simulated);
  }
  if (runtime.version.empty()) return "";
  if (runtime.layers_fused_ahead == 0) return "Measured in " + runtime_title(runtime) + ".";
  return fmt::format(
      "Measured in {}, with {} fused as release 1.32 does; older ones may be slower.",
      runtime_title(runtime), count_of(runtime.layers_fused_ahead, "layer"));
}

std::string describe_speed(const RuntimeAccount& runtime) {
  const std::optional<double> ratio = speed_up(runtime);
  if (!ratio) return "";
  const Speeds& speeds = *runtime.speeds;
  std::string text = fmt::format("On {} of this CPU, the result is {}",
                                 count_of(speeds.threads, "thread"), describe_ratio(*ratio));
  if (*ratio < 1 / kTimingNoise && !is_slower(runtime)) {
    text += fmt::format(" (by under {})", format_seconds(kCallNoise));
  }
  if (speeds.batch_size == 1) return text + ".";
  return text + fmt::format(", and {} in batches of {}.",
                            describe_ratio(speed_up_in_batches(speeds)), speeds.batch_size);
}

std::string describe_kernels(const RuntimeAccount& runtime) {
  if (runtime.layers.empty()) return "";
  return fmt::format("{} of {} ran in integers.", count_integer_layers(runtime),
                     count_of(std::ssize(runtime.layers), "layer"));
}

}  // namespace wring
