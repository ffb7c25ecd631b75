// mel_distance: how unlike the original's a waveform sounds, whatever its phase and its pace.
#include <algorithm>
#include <cmath>

#include "core/signal/mel.h"
#include "core/stats/metrics/metrics.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

constexpr const char* kDistances = "distances";
constexpr const char* kWaveforms = "waveforms";

// Few bands, so that they follow a voice's timbre and not its pitch. A model's own rate is not
// known, and only moves them.
constexpr MelOptions kVoiceBands{.sample_rate = 22050,
                                 .frame_length = 1024,
                                 .hop_length = 256,
                                 .fft_length = 1024,
                                 .bands = 40,
                                 .highest_hertz = 11025};
// What is 60 dB under the original's loudest band counts as silence.
constexpr double kSilentShare = 1e-6;
constexpr double kLeastPower = 1e-20;
// From an even stretch, in frames. It keeps the time in step with the length.
constexpr int64_t kFarthestWarp = 256;
// Warping alone would forgive any pace. This costs about 1 dB for each tenth of the length.
constexpr double kCostOfStretch = 10;

// The mean distance between frames along the best alignment, by dynamic time warping with steps
// that weigh as many frames as they advance, so that every path has the same weight.
double warped_distance(std::span<const double> longer, std::span<const double> shorter) {
  const int64_t bands = kVoiceBands.bands;
  const int64_t rows = std::ssize(longer) / bands;
  const int64_t columns = std::ssize(shorter) / bands;
  std::vector<double> above(columns + 1, HUGE_VAL);
  std::vector<double> costs(columns + 1, HUGE_VAL);
  above[0] = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t even = row * columns / rows;
    const int64_t first = std::max<int64_t>(even - kFarthestWarp, 0);
    costs[first] = HUGE_VAL;
    for (int64_t column = first; column < std::min(even + kFarthestWarp + 1, columns); ++column) {
      double squares = 0;
      for (int64_t band = 0; band < bands; ++band) {
        const double difference = longer[row * bands + band] - shorter[column * bands + band];
        squares += difference * difference;
      }
      const double distance = std::sqrt(squares / bands);
      costs[column + 1] =
          distance + std::min({above[column] + distance, above[column + 1], costs[column]});
    }
    std::swap(above, costs);
  }
  return above[columns] / static_cast<double>(rows + columns);
}

class MelDistance final : public Metric {
 public:
  using Metric::Metric;

  void add(const MetricInput& batch, MetricState& state) const override {
    const MetricOutput& output = batch.output();
    const int64_t rows = count_waveforms(output.reference);
    if (rows == 0 || count_waveforms(output.value) != rows) {
      throw InputError(
          "needs waveforms, such as [batch, samples] or [batch, 1, samples], but output '{}' is "
          "{}; "
          "name the right one with the metric's `output`",
          output.name, to_string(output.reference.shape()));
    }
    const Tensor own = dense_floats(output.value);
    const Tensor original = dense_floats(output.reference);
    const auto waveform = [](const Tensor& all, int64_t row) {
      return all.values<float>().subspan(row * all.dim(-1), all.dim(-1));
    };
    for (int64_t row = 0; row < rows; ++row) {
      if (!is_sound(waveform(original, row))) continue;
      state.sums[kDistances].add(distance(waveform(own, row), waveform(original, row)));
      ++state.counts[kWaveforms];
    }
  }

  double result(const MetricState& state) const override {
    if (std::isnan(state.sum(kDistances))) return HUGE_VAL;
    return average(state.sum(kDistances), state.count(kWaveforms));
  }

 private:
  static bool is_sound(std::span<const float> signal) {
    return !signal.empty() && std::ranges::all_of(signal, [](float x) { return std::isfinite(x); });
  }

  double distance(std::span<const float> own, std::span<const float> original) const {
    if (!is_sound(own)) return HUGE_VAL;
    std::vector<double> first = mel_.power(original);
    std::vector<double> second = mel_.power(own);
    const double silence = std::max(kSilentShare * std::ranges::max(first), kLeastPower);
    for (std::vector<double>* spectra : {&first, &second}) {
      for (double& power : *spectra) power = 10 * std::log10(std::max(power, silence));
    }
    if (first.size() < second.size()) std::swap(first, second);
    const double stretch = std::log(static_cast<double>(own.size()) / original.size());
    return warped_distance(first, second) + kCostOfStretch * std::abs(stretch);
  }

  MelSpectrogram mel_{kVoiceBands};
};

}  // namespace

int64_t count_waveforms(const Tensor& output) {
  if (!is_floating(output.dtype()) || output.rank() == 0) return 0;
  if (output.rank() == 1) return 1;
  const Shape& shape = output.shape();
  return without_ones({shape.begin() + 1, shape.end() - 1}).empty() ? shape.front() : 0;
}

std::unique_ptr<Metric> make_mel_distance(const MetricOptions& options) {
  return std::make_unique<MelDistance>(options);
}

}  // namespace wring
