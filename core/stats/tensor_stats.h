#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/stats/exact_sum.h"
#include "core/tensor/histogram.h"

namespace wring {

// What a method wants to know of one tensor. Each figure costs one more read of the tensor.
struct StatsRequest {
  std::string tensor;
  bool histogram = true;
  bool sample_extremes = false;
  std::optional<int64_t> channel_axis;  // asks for the mean of each channel along this axis
  bool channel_spread = false;          // and for each one's extremes and mean square
};

// All that is known of a tensor after some batches. Merging is exact, so it is the same whichever
// ranks and threads saw which batches.
struct TensorStats {
  Histogram histogram;

  // Sums of each sample's least and greatest value, and greatest magnitude, where finite.
  ExactSum sample_min_sum;
  ExactSum sample_max_sum;
  ExactSum sample_magnitude_sum;
  int64_t samples = 0;

  // Empty if not asked for, or if the number of channels varied.
  std::vector<ExactSum> channel_sums;
  int64_t values_per_channel = 0;
  bool channels_varied = false;
  // With them: the size of each of the last axes, in order, summed over the values of one channel.
  std::array<int64_t, 3> extent_sums{};
  // With `channel_spread`. The extremes mean nothing if a value was NaN.
  std::vector<float> channel_minima;
  std::vector<float> channel_maxima;
  std::vector<ExactSum> channel_square_sums;

  void merge(const TensorStats& other);
  bool operator==(const TensorStats&) const = default;
};

int64_t finite_count(const Histogram& histogram);

// Whether each channel's spread is known, and every value was finite.
bool has_channel_spread(const TensorStats& stats);

// The histogram of a tensor on the host.
TensorStats stats_of(const Tensor& values);

// Combines `values`, element by element, with those of every other rank, in place.
struct IntegerAllReduce {
  std::function<void(std::span<int64_t> values)> sum;
  std::function<void(std::span<int64_t> values)> max;
};

// Merges each record with its counterpart on every other rank, in two collectives whatever their
// number, and a third for channels' extremes. Only octaves that some rank occupies are sent.
void merge_across_ranks(std::span<TensorStats> records, const IntegerAllReduce& all_reduce);

// Gathers one tensor's statistics on a device. One thread may use it at a time.
class StatsCollector {
 public:
  StatsCollector(StatsRequest request, Device& device);

  // `x` has a floating type, and is one batch's value of the tensor (or one iteration's). If its
  // first axis has `samples` entries they are the samples; otherwise it counts as one.
  void add(const Tensor& x, int64_t samples);

  // The same for a tensor that holds padding: `valid` is bool, and broadcasts to `x`.
  void add(const Tensor& x, int64_t samples, const Tensor& valid);

  TensorStats finish();

 private:
  void add_extremes(const Tensor& lowest, const Tensor& highest, int64_t samples);
  void add_channel_sums(const Tensor& x, int64_t counted);
  void add_channel_spread(const Tensor& lowest, const Tensor& highest, const Tensor& x);
  void drain_if_due();
  void drain();

  StatsRequest request_;
  Device* device_;
  std::unique_ptr<HistogramCounter> counter_;
  int64_t padding_count_ = 0;
  TensorStats stats_;
  // A vector for each batch, still on the device and not yet in `stats_`.
  Tensors pending_minima_;
  Tensors pending_maxima_;
  Tensors pending_sums_;
  Tensors pending_spreads_;  // each channel's minimum, then maxima, then sums of squares
};

}  // namespace wring
