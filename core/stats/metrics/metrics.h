#pragma once

#include <limits>
#include <memory>
#include <span>

#include "core/stats/metric.h"

// What the metrics' own files share. To add a metric, define its class, declare its maker here, and
// give it a row in registry.cpp.
namespace wring {

std::unique_ptr<Metric> make_top1(const MetricOptions& options);
std::unique_ptr<Metric> make_top5(const MetricOptions& options);
std::unique_ptr<Metric> make_agreement(const MetricOptions& options);
std::unique_ptr<Metric> make_auc(const MetricOptions& options);
std::unique_ptr<Metric> make_miou(const MetricOptions& options);
std::unique_ptr<Metric> make_perplexity(const MetricOptions& options);
std::unique_ptr<Metric> make_kl(const MetricOptions& options);
std::unique_ptr<Metric> make_kl_p99(const MetricOptions& options);
std::unique_ptr<Metric> make_sqnr(const MetricOptions& options);
std::unique_ptr<Metric> make_cosine(const MetricOptions& options);
std::unique_ptr<Metric> make_rmse(const MetricOptions& options);
std::unique_ptr<Metric> make_mae(const MetricOptions& options);
std::unique_ptr<Metric> make_map(const MetricOptions& options);
std::unique_ptr<Metric> make_wer(const MetricOptions& options);
std::unique_ptr<Metric> make_mel_distance(const MetricOptions& options);

// Whether `wer` can read an output by that MetricInput::vocabulary.
bool scores_vocabulary(const Tensor& output, const Tensor& vocabulary);
// How many signals an output holds along its last axis, for `mel_distance`; 0 if it is no such.
int64_t count_waveforms(const Tensor& output);

inline constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();

// NaN if `count` is zero.
inline double average(double total, int64_t count) {
  return count == 0 ? kNotANumber : total / static_cast<double>(count);
}

// Whether each element of a shape, in row-major order, counts.
class Counted {
 public:
  // `valid` broadcasts to `shape`, or is undefined.
  Counted(const Tensor& valid, const Shape& shape);
  // For a tensor with one entry for each of a batch's positions.
  Counted(const MetricInput& batch, const Shape& positions);

  bool operator[](size_t index) const { return flags_.empty() || flags_[index]; }

 private:
  Tensor storage_;
  std::span<const bool> flags_;
};

// `x` as row-major float32.
Tensor dense_floats(const Tensor& x);

// So that [8, 1] and [8] compare equal.
Shape without_ones(Shape shape);

// Whether the two models gave `output` the same shape. `state` keeps count of those that differ,
// for warn_of_incomparable.
bool is_comparable(const MetricOutput& output, MetricState& state);
void warn_of_incomparable(const std::string& metric, const MetricState& state);

}  // namespace wring
