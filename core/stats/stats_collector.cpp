#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/stats/tensor_stats.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// Fetching from a GPU waits for all its work, so the results of this many batches go together.
constexpr size_t kMostPending = 64;

Tensor fill_padding(const Tensor& x, const Tensor& valid, float value) {
  return map(MapOp::kSelect, valid, x, Tensor::scalar(value));
}

// The runs along the last axis that are not padding, behind axes of one. Undefined if padding
// divides some run, or if none is left.
Tensor unpadded_rows(const Tensor& x, const Tensor& valid) {
  if (x.rank() < 2 || valid.rank() == 0 || valid.dim(-1) != 1) return {};
  Shape shape = x.shape();
  shape.back() = 1;
  const std::vector<uint8_t> is_valid = broadcast_to(valid, shape).to_vector<uint8_t>();
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < std::ssize(is_valid); ++row) {
    if (is_valid[row] != 0) rows.push_back(row);
  }
  if (rows.empty()) return {};
  shape.assign(x.rank() - 2, 1);
  shape.insert(shape.end(), {std::ssize(rows), x.dim(-1)});
  return reshape(take(reshape(x, {-1, x.dim(-1)}), Tensor::of(rows), 0), shape);
}

// Empties `vectors`, and returns their elements, with one transfer from their device.
std::vector<float> fetch(Tensors& vectors) {
  const Tensors parts = std::exchange(vectors, {});
  if (parts.empty()) return {};
  return (parts.size() == 1 ? parts.front() : concatenate(parts, 0)).to_vector<float>();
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
  if (request_.channel_spread) add_channel_spread(values, values, values);
  drain_if_due();
}

void StatsCollector::add(const Tensor& x, int64_t samples, const Tensor& valid) {
  if (x.size() == 0) return;
  const Tensor values = cast(to_device(x, *device_), DType::kFloat32);
  const auto lowest = [&] { return fill_padding(values, valid, kInfinity); };
  const auto highest = [&] { return fill_padding(values, valid, -kInfinity); };
  if (request_.sample_extremes) add_extremes(lowest(), highest(), samples);

  const bool channels_are_last =
      !request_.channel_axis || normalize_axis(*request_.channel_axis, x.rank()) == x.rank() - 1;
  if (const Tensor rows = channels_are_last ? unpadded_rows(values, valid) : Tensor();
      rows.defined()) {
    if (counter_) counter_->add(rows);
    if (request_.channel_axis) add_channel_sums(rows, rows.size());
    if (request_.channel_spread) add_channel_spread(rows, rows, rows);
    return drain_if_due();
  }

  const int64_t counted =
      std::ranges::count(valid.to_vector<uint8_t>(), 1) * (values.size() / valid.size());
  if (counter_) {
    // Padding goes in as NaN, which touches no bin or extreme, and finish() takes it out again.
    counter_->add(fill_padding(values, valid, std::numeric_limits<float>::quiet_NaN()));
    padding_count_ += values.size() - counted;
  }
  if (request_.channel_axis) {
    const Tensor zeroed = fill_padding(values, valid, 0);
    add_channel_sums(zeroed, counted);
    if (request_.channel_spread) add_channel_spread(lowest(), highest(), zeroed);
  }
  drain_if_due();
}

TensorStats StatsCollector::finish() {
  drain();
  if (counter_) {
    stats_.histogram = counter_->read();
    stats_.histogram.nans -= padding_count_;
  }
  return std::move(stats_);
}

void StatsCollector::add_extremes(const Tensor& lowest, const Tensor& highest, int64_t samples) {
  const bool by_sample = lowest.rank() > 0 && lowest.dim(0) == samples;
  const std::vector<int64_t> axes = by_sample ? axes_but(lowest, 0) : all_axes(lowest);
  pending_minima_.push_back(reshape(reduce(ReduceOp::kMin, lowest, axes), {-1}));
  pending_maxima_.push_back(reshape(reduce(ReduceOp::kMax, highest, axes), {-1}));
}

void StatsCollector::drain_if_due() {
  const size_t pending = std::max(pending_minima_.size(), pending_sums_.size());
  if (device_ == &host() || pending >= kMostPending) drain();
}

void StatsCollector::drain() {
  if (stats_.channels_varied) {
    pending_sums_.clear();
    pending_spreads_.clear();
  }
  const std::vector<float> sums = fetch(pending_sums_);
  for (auto next = sums.begin(); next != sums.end();) {
    for (ExactSum& total : stats_.channel_sums) total.add(*next++);
  }
  const std::vector<float> spreads = fetch(pending_spreads_);
  if (!spreads.empty()) {
    stats_.channel_minima.resize(stats_.channel_sums.size(), kInfinity);
    stats_.channel_maxima.resize(stats_.channel_sums.size(), -kInfinity);
    stats_.channel_square_sums.resize(stats_.channel_sums.size());
  }
  for (auto next = spreads.begin(); next != spreads.end();) {
    // Adding zero turns -0 into +0.
    for (float& least : stats_.channel_minima) least = std::min(least, *next++ + 0.0F);
    for (float& greatest : stats_.channel_maxima) greatest = std::max(greatest, *next++ + 0.0F);
    for (ExactSum& total : stats_.channel_square_sums) total.add(*next++);
  }

  const std::vector<float> minima = fetch(pending_minima_);
  const std::vector<float> maxima = fetch(pending_maxima_);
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
  pending_sums_.push_back(reshape(reduce(ReduceOp::kSum, x, axes_but(x, axis)), {-1}));
  // Merging makes room for the channels, or notices that their number has changed.
  TensorStats batch;
  if (std::ssize(stats_.channel_sums) != x.dim(axis)) batch.channel_sums.resize(x.dim(axis));
  batch.values_per_channel = counted / x.dim(axis);
  // Only the axes after the channels, which are those that a convolution slides along.
  for (int64_t back = 1; back < x.rank() - axis && back <= std::ssize(batch.extent_sums); ++back) {
    batch.extent_sums.end()[-back] = x.dim(-back) * batch.values_per_channel;
  }
  stats_.merge(batch);
}

void StatsCollector::add_channel_spread(const Tensor& lowest, const Tensor& highest,
                                        const Tensor& x) {
  const std::vector<int64_t> axes = axes_but(x, normalize_axis(*request_.channel_axis, x.rank()));
  pending_spreads_.push_back(reshape(reduce(ReduceOp::kMin, lowest, axes), {-1}));
  pending_spreads_.push_back(reshape(reduce(ReduceOp::kMax, highest, axes), {-1}));
  pending_spreads_.push_back(reshape(sum_of_squares(x, axes), {-1}));
}

TensorStats stats_of(const Tensor& values) {
  StatsCollector collector({}, host());
  collector.add(values, 1);
  return collector.finish();
}

}  // namespace wring
