#include "compression/effect/fidelity.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int64_t kMostReferenceBytes = int64_t{64} << 20;
constexpr float kLeastMaskValue = 1e9F;
// A sample has a changed shape if one of its n rounded values crosses a step. Errors of deviation d
// do that with a chance of 0.8 n d, so at 22 dB below this over n the chance is one in fifty.
constexpr double kShapeEnergy = 0.1;
// Of a whole number, against 1 if it changes. At 22 dB, one in forty does.
constexpr double kEnergyOfAnswer = 4;
// The usual sample may be this much noisier than the whole before it is the one that counts.
constexpr double kUsualSampleAllowance = 4;
// Of the noise of one sample, and of a batch whose values are not finite.
constexpr double kLeastNoise = 1e-12;
constexpr double kMostNoise = 100;

// The goal leaves room for so much more noise on other samples, and no more.
constexpr double kUsualUncertainty = 1.25;

enum FidelitySum : uint8_t {
  kError,
  kEnergy,
  kLogNoise,
  kSamples,
  kErrorSquares,
  kProducts,
  kEnergySquares,
  kFidelitySums
};

std::vector<double> energies_by_sample(const Tensor& x, int64_t samples) {
  const bool has_samples = x.rank() > 0 && x.dim(0) == samples;
  return reduce(ReduceOp::kSum, x * x, has_samples ? axes_but(x, 0) : all_axes(x))
      .to_vector<double>();
}

double total_of(const std::vector<double>& values) {
  double total = 0;
  for (const double value : values) total += value;
  return total;
}

// A result of another shape is lost, unless a tensor that decides the shape answers for that.
std::array<double, kFidelitySums> compare(const JudgedTensor& judged,
                                          const CountedTensor& reference, const Tensor& result,
                                          int64_t samples, bool are_shapes_judged) {
  const bool is_comparable = result.shape() == reference.value.shape();
  if (reference.value.size() == 0) return {};
  if (!is_floating(result.dtype())) {
    const auto size = static_cast<double>(reference.value.size());
    const Tensor same =
        is_comparable ? map(MapOp::kEqual, result, reference.value) : Tensor::scalar(0.0F);
    const auto kept =
        reduce(ReduceOp::kSum, cast(same, DType::kFloat64), all_axes(same)).item<double>();
    return {size - kept, kEnergyOfAnswer * size, std::log(kLeastNoise), 1};
  }
  const Tensor right = judged_values(reference.value, reference.value, reference.valid);
  const double energy = judged_energy(judged, right, samples);
  const auto count = static_cast<double>(samples);
  if (!is_comparable && are_shapes_judged) return {0, energy, count * std::log(kLeastNoise), count};
  if (!is_comparable) return {energy, energy, 0, count};

  const std::vector<double> errors =
      energies_by_sample(judged_values(result, reference.value, reference.valid) - right, samples);
  const double error = total_of(errors);
  if (!std::isfinite(error)) return {kMostNoise * energy, energy, 0, count};
  std::vector<double> energies = energies_by_sample(right, samples);
  const auto parts = static_cast<double>(errors.size());
  if (judged.decides_shape) std::ranges::fill(energies, energy / parts);
  std::array<double, kFidelitySums> sums{error, energy, 0, count};
  for (size_t at = 0; at < errors.size(); ++at) {
    const double noise = energies[at] > 0 ? errors[at] / energies[at] : 0;
    sums[kLogNoise] += std::log(std::clamp(noise, kLeastNoise, kMostNoise)) * count / parts;
    sums[kErrorSquares] += errors[at] * errors[at];
    sums[kProducts] += errors[at] * energies[at];
    sums[kEnergySquares] += energies[at] * energies[at];
  }
  return sums;
}

// Pooled over the samples; but more where a few of them make most of it, so that others may well
// make more, and where one with huge outputs would hide the ruin of the rest.
double cautious_noise(const std::array<double, kFidelitySums>& sums) {
  const double pooled = sums[kError] / sums[kEnergy];
  const double scatter =
      sums[kErrorSquares] - 2 * pooled * sums[kProducts] + pooled * pooled * sums[kEnergySquares];
  const double standard_error = std::sqrt(std::max(scatter, 0.0)) / sums[kEnergy];
  return std::max({pooled, (pooled + 2 * standard_error) / kUsualUncertainty,
                   std::exp(sums[kLogNoise] / sums[kSamples]) / kUsualSampleAllowance});
}

std::vector<CountedTensor> run_counted(const Executor& executor, const PaddingFinder& padding,
                                       const Batch& batch) {
  PaddingTrace trace = padding.trace(batch);
  std::vector<CountedTensor> outputs;
  for (const MarkedTensor& output : executor.run(batch.inputs, trace)) {
    outputs.push_back(without_repeats(output, batch));
  }
  return outputs;
}

}  // namespace

double Departure::noise() const { return std::ranges::max(noises); }

double judged_energy(const JudgedTensor& judged, const Tensor& values, int64_t samples) {
  const auto count = static_cast<double>(samples);
  return judged.decides_shape ? kShapeEnergy * count * count / static_cast<double>(values.size())
                              : total_of(energies_by_sample(values, samples));
}

Tensor judged_values(const Tensor& x, const Tensor& reference, const Tensor& valid) {
  Tensor counts = map(MapOp::kLess, map(MapOp::kAbs, cast(reference, DType::kFloat32)),
                      Tensor::scalar(kLeastMaskValue));
  if (valid.defined()) counts = map(MapOp::kAnd, std::move(counts), valid);
  return map(MapOp::kSelect, std::move(counts), cast(x, DType::kFloat32), Tensor::scalar(0.0F));
}

Fidelity::Fidelity(const Model& floats, std::vector<JudgedTensor> judged,
                   std::unique_ptr<Dataset> samples)
    : floats_(floats), judged_(std::move(judged)), samples_(std::move(samples)), padding_(floats) {}

std::vector<CountedTensor> Fidelity::reference_for(const Batch& batch, Device& device) const {
  {
    const std::scoped_lock lock(mutex_);
    if (kept_.contains(batch.index)) return kept_.at(batch.index);
    if (!reference_) {
      reference_.emplace(giving(floats_, judged_), device, std::vector<std::string>(),
                         WeightCopies::kPerUse);
    }
  }
  std::vector<CountedTensor> outputs = run_counted(*reference_, padding_, batch);
  const std::scoped_lock lock(mutex_);
  for (const CountedTensor& output : outputs) kept_bytes_ += output.value.byte_count();
  if (kept_bytes_ <= kMostReferenceBytes) kept_[batch.index] = outputs;
  return outputs;
}

Departure Fidelity::measure(const Model& candidate, Worker& worker) const {
  const Executor executor(giving(candidate, judged_), worker.device(), {}, WeightCopies::kPerUse);
  const bool are_shapes_judged = std::ranges::any_of(judged_, &JudgedTensor::decides_shape);
  const Tensors totals =
      worker.sum("checking", *samples_, std::vector<Shape>(judged_.size() * kFidelitySums),
                 DType::kFloat64, [&](const Batch& batch, const Worker::AddTerm& add) {
                   const std::vector<CountedTensor> right = reference_for(batch, worker.device());
                   const std::vector<CountedTensor> got = run_counted(executor, padding_, batch);
                   for (size_t at = 0; at < judged_.size(); ++at) {
                     size_t total = at * kFidelitySums;
                     for (const double term : compare(judged_[at], right[at], got[at].value,
                                                      batch.samples, are_shapes_judged)) {
                       add(total++, Tensor::scalar(term));
                     }
                   }
                 });
  Departure departure;
  for (size_t first = 0; first < totals.size(); first += kFidelitySums) {
    std::array<double, kFidelitySums> sums{};
    for (size_t sum = 0; sum < sums.size(); ++sum) sums[sum] = totals[first + sum].item<double>();
    const bool is_known = sums[kEnergy] > 0;
    departure.noises.push_back(is_known ? cautious_noise(sums) : 0);
    departure.energies.push_back(is_known ? sums[kEnergy] / sums[kSamples] : 0);
  }
  return departure;
}

}  // namespace wring
