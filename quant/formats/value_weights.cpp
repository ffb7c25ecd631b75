#include "quant/formats/value_weights.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/strides.h"

namespace wring {
namespace {

// Each sign has four bins an octave, from the greatest magnitude down; the last takes the rest.
constexpr int kBinsPerSide = 32;
constexpr int kWeightBins = 2 * kBinsPerSide;
// Neighbouring bins are pooled until they hold this many values.
constexpr double kFewestPooled = 64;
// Each pool counts as having this many more values, of the average weight.
constexpr double kPriorValues = 16;
// A gradient tells of small errors only, so none licenses clipping a value altogether.
constexpr double kLeastWeight = 0.125;

// `share` is a value over the greatest magnitude. Its bits are a logarithm that is near enough.
int bin_of(float share) {
  constexpr int kDroppedBits = 21;
  constexpr auto kTop = static_cast<int>(std::bit_cast<uint32_t>(1.0F) >> kDroppedBits) - 1;
  const auto bits = std::bit_cast<uint32_t>(share);
  const auto level = static_cast<int>((bits & 0x7FFFFFFFU) >> kDroppedBits);
  return static_cast<int>(bits >> 31U) * kBinsPerSide +
         std::clamp(kTop - level, 0, kBinsPerSide - 1);
}

}  // namespace

std::vector<Shape> ValueWeights::term_shapes() { return {{kWeightBins}, {kWeightBins}}; }

Tensors ValueWeights::terms(const Tensor& x, const Tensor& gradient, double magnitude) {
  const auto in_memory_order = [order = memory_order(x)](const Tensor& tensor) {
    return row_major(cast(to_device(permute(tensor, order), host()), DType::kFloat32));
  };
  const Tensor values = in_memory_order(x);
  const Tensor slopes = in_memory_order(gradient);
  const std::span<const float> slope = slopes.values<float>();
  const auto factor = static_cast<float>(1 / magnitude);
  std::vector<double> counts(kWeightBins);
  std::vector<double> energies(kWeightBins);
  size_t at = 0;
  for (const float value : values.values<float>()) {
    // Every grid holds zero exactly.
    const double counted = value != 0 ? 1 : 0;
    const int bin = bin_of(value * factor);
    counts[bin] += counted;
    energies[bin] += counted * slope[at] * slope[at];
    ++at;
  }
  return {Tensor::of(counts), Tensor::of(energies)};
}

ValueWeights::ValueWeights(const Tensors& totals, double magnitude)
    : magnitude_(magnitude), weights_(kWeightBins, 1) {
  const std::vector<double> counts = totals[0].to_vector<double>();
  const std::vector<double> energies = totals[1].to_vector<double>();
  const double mean =
      std::reduce(energies.begin(), energies.end()) / std::reduce(counts.begin(), counts.end());
  if (!std::isnormal(mean)) return;
  for (int first = 0; first < kWeightBins;) {
    double count = 0;
    double energy = 0;
    int end = first;
    do {
      count += counts[end];
      energy += energies[end];
    } while (++end % kBinsPerSide != 0 && count < kFewestPooled);
    const double weight = (energy / mean + kPriorValues) / (count + kPriorValues);
    std::fill(weights_.begin() + first, weights_.begin() + end, std::max(weight, kLeastWeight));
    first = end;
  }
}

double ValueWeights::weight_of(double value) const {
  return weights_[bin_of(static_cast<float>(value / magnitude_))];
}

}  // namespace wring
