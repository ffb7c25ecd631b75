#include <algorithm>
#include <cmath>
#include <limits>

#include "core/stats/tensor_stats.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::vector<int64_t> axes_but(const Tensor& x, int64_t kept) {
  std::vector<int64_t> axes = all_axes(x);
  std::erase(axes, kept);
  return axes;
}

Tensor fill_padding(const Tensor& x, const Tensor& valid, float value) {
  return map(MapOp::kSelect, valid, x, Tensor::scalar(value));
}

}  // namespace

StatsCollector::StatsCollector(StatsRequest request, Device& device)
    : request_(std::move(request)),
      device_(&device),
      counter_(request_.histogram ? device.make_histogram() : nullptr) {}

void StatsCollector::add(const Tensor& x, int64_t samples) {
  if (x.size() == 0) return;
  const Tensor values = cast(to_device(x, *device_), DType::kFloat32);
  if (counter_) counter_->add(values);
  if (request_.sample_extremes) add_extremes(values, values, samples);
  if (request_.channel_axis) add_channel_sums(values, values.size());
}

void StatsCollector::add(const Tensor& x, int64_t samples, const Tensor& valid) {
  if (x.size() == 0) return;
  const Tensor values = cast(to_device(x, *device_), DType::kFloat32);
  const int64_t counted =
      std::ranges::count(valid.to_vector<uint8_t>(), 1) * (values.size() / valid.size());
  if (counter_) {
    // Padding goes in as NaN, which touches no bin or extreme, and finish() takes it out again.
    counter_->add(fill_padding(values, valid, std::numeric_limits<float>::quiet_NaN()));
    padding_count_ += values.size() - counted;
  }
  if (request_.sample_extremes) {
    add_extremes(fill_padding(values, valid, kInfinity), fill_padding(values, valid, -kInfinity),
                 samples);
  }
  if (request_.channel_axis) add_channel_sums(fill_padding(values, valid, 0), counted);
}

TensorStats StatsCollector::finish() {
  if (counter_) {
    stats_.histogram = counter_->read();
    stats_.histogram.nans -= padding_count_;
  }
  return std::move(stats_);
}

void StatsCollector::add_extremes(const Tensor& lowest, const Tensor& highest, int64_t samples) {
  const bool by_sample = lowest.rank() > 0 && lowest.dim(0) == samples;
  const std::vector<int64_t> axes = by_sample ? axes_but(lowest, 0) : all_axes(lowest);
  const auto minima = reduce(ReduceOp::kMin, lowest, axes).to_vector<float>();
  const auto maxima = reduce(ReduceOp::kMax, highest, axes).to_vector<float>();
  for (size_t i = 0; i < minima.size(); ++i) {
    if (!std::isfinite(minima[i]) || !std::isfinite(maxima[i])) continue;
    stats_.sample_min_sum.add(minima[i]);
    stats_.sample_max_sum.add(maxima[i]);
    stats_.sample_magnitude_sum.add(std::max(-minima[i], maxima[i]));
    ++stats_.samples;
  }
}

void StatsCollector::add_channel_sums(const Tensor& x, int64_t counted) {
  const int64_t axis = normalize_axis(*request_.channel_axis, x.rank());
  const auto sums = reduce(ReduceOp::kSum, x, axes_but(x, axis)).to_vector<float>();
  TensorStats batch;
  batch.channel_sums.resize(sums.size());
  for (size_t i = 0; i < sums.size(); ++i) batch.channel_sums[i].add(sums[i]);
  batch.values_per_channel = counted / x.dim(axis);
  for (int64_t back = 1; back < x.rank() && back <= std::ssize(batch.extent_sums); ++back) {
    batch.extent_sums.end()[-back] = x.dim(-back) * batch.values_per_channel;
  }
  stats_.merge(batch);
}

}  // namespace wring
