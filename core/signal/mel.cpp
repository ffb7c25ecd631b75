#include "core/signal/mel.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numbers>
#include <numeric>
#include <unsupported/Eigen/FFT>

namespace wring {
namespace {

constexpr double kPreEmphasis = 0.97;

// Slaney's scale is linear below this, and logarithmic above.
constexpr double kKneeHertz = 1000;
constexpr double kKneeMels = 15;
const double kMelsPerNeper = 27 / std::log(6.4);

double to_mels(double hertz, MelStyle style) {
  if (style == MelStyle::kKaldi) return 1127 * std::log1p(hertz / 700);
  return hertz < kKneeHertz ? hertz / kKneeHertz * kKneeMels
                            : kKneeMels + std::log(hertz / kKneeHertz) * kMelsPerNeper;
}

double slaney_to_hertz(double mels) {
  return kKneeHertz *
         (mels < kKneeMels ? mels / kKneeMels : std::exp((mels - kKneeMels) / kMelsPerNeper));
}

// One weight for each bin. Kaldi's triangles are straight in mels, and librosa's in hertz.
std::vector<double> triangle(const MelOptions& options, int64_t band) {
  const bool is_kaldi = options.style == MelStyle::kKaldi;
  const auto corner = [&](int64_t index) {
    const double mels = std::lerp(to_mels(options.lowest_hertz, options.style),
                                  to_mels(options.highest_hertz, options.style),
                                  static_cast<double>(index) / (options.bands + 1));
    return is_kaldi ? mels : slaney_to_hertz(mels);
  };
  const double left = corner(band);
  const double peak = corner(band + 1);
  const double right = corner(band + 2);
  const double height = is_kaldi ? 1 : 2 / (right - left);
  std::vector<double> weights(options.fft_length / 2 + 1);
  for (size_t bin = 0; bin < weights.size(); ++bin) {
    const double hertz = static_cast<double>(bin) * options.sample_rate / options.fft_length;
    const double at = is_kaldi ? to_mels(hertz, options.style) : hertz;
    weights[bin] = height * std::max(0.0, std::min((at - left) / (peak - left),
                                                   (right - at) / (right - peak)));
  }
  return weights;
}

// As NumPy's pad with mode "reflect".
int64_t reflected(int64_t position, int64_t length) {
  if (position >= 0 && position < length) return position;
  const int64_t period = std::max<int64_t>(2 * (length - 1), 1);
  const int64_t phase = std::abs(position) % period;
  return std::min(phase, period - phase);
}

}  // namespace

MelSpectrogram::MelSpectrogram(const MelOptions& options)
    : options_(options), window_(options.frame_length) {
  const int64_t period = options.frame_length - (options.style == MelStyle::kKaldi ? 1 : 0);
  for (int64_t at = 0; at < options.frame_length; ++at) {
    const double hann = 0.5 - 0.5 * std::cos(2 * std::numbers::pi * at / period);
    window_[at] = std::pow(hann, options.window_power);
  }
  for (int64_t band = 0; band < options.bands; ++band) {
    const std::vector<double> weights = triangle(options, band);
    const auto first = std::ranges::find_if(weights, [](double weight) { return weight > 0; });
    bands_.push_back({static_cast<size_t>(first - weights.begin()),
                      {first, std::find(first, weights.end(), 0.0)}});
  }
}

int64_t MelSpectrogram::frame_count(int64_t samples) const {
  const int64_t margins = options_.style == MelStyle::kLibrosa ? options_.frame_length / 2 * 2 : 0;
  const int64_t spare = samples + margins - options_.frame_length;
  return samples == 0 || spare < 0 ? 0 : 1 + spare / options_.hop_length;
}

void MelSpectrogram::read_frame(std::span<const float> signal, int64_t index,
                                std::span<double> frame) const {
  const bool is_kaldi = options_.style == MelStyle::kKaldi;
  const int64_t length = std::ssize(frame);
  const int64_t start = index * options_.hop_length - (is_kaldi ? 0 : length / 2);
  for (int64_t at = 0; at < length; ++at) {
    frame[at] = signal[reflected(start + at, std::ssize(signal))];
  }
  if (is_kaldi) {
    const double mean = std::accumulate(frame.begin(), frame.end(), 0.0) / length;
    for (double& value : frame) value -= mean;
    for (int64_t at = length - 1; at >= 0; --at) {
      frame[at] -= kPreEmphasis * frame[std::max<int64_t>(at - 1, 0)];
    }
  }
  for (int64_t at = 0; at < length; ++at) frame[at] *= window_[at];
}

std::vector<double> MelSpectrogram::power(std::span<const float> signal) const {
  Eigen::FFT<double> fourier;
  fourier.SetFlag(Eigen::FFT<double>::HalfSpectrum);
  std::vector<double> frame(options_.fft_length);
  std::vector<std::complex<double>> spectrum;
  std::vector<double> result;
  const int64_t frames = frame_count(std::ssize(signal));
  result.reserve(frames * bands_.size());
  for (int64_t index = 0; index < frames; ++index) {
    read_frame(signal, index, std::span(frame).first(options_.frame_length));
    fourier.fwd(spectrum, frame);
    for (const auto& [first_bin, weights] : bands_) {
      double sum = 0;
      for (size_t at = 0; at < weights.size(); ++at) {
        sum += weights[at] * std::norm(spectrum[first_bin + at]);
      }
      result.push_back(sum);
    }
  }
  return result;
}

}  // namespace wring
