// sqnr and cosine, against the original model; rmse and mae, against the labels.
#include <algorithm>
#include <cmath>

#include "core/stats/metrics/metrics.h"

namespace wring {
namespace {

constexpr const char* kCount = "count";
constexpr const char* kSum = "total";

class Sqnr final : public Metric {
 public:
  using Metric::Metric;

  void add(const MetricInput& batch, MetricState& state) const override {
    for (const MetricOutput& output : batch.outputs) {
      if (is_comparable(output, state)) add_output(output, state);
    }
  }

  void warn(const MetricState& state) const override {
    warn_of_incomparable(options().name, state);
  }

  double result(const MetricState& state) const override {
    if (state.count(kCount) == 0) return kNotANumber;
    const double noise = state.sum(kNoise);
    if (std::isnan(noise)) return -HUGE_VAL;  // a finite value became NaN or infinite
    return noise == 0 ? HUGE_VAL : 10 * std::log10(state.sum(kSignal) / noise);
  }

 private:
  static constexpr const char* kSignal = "signal";
  static constexpr const char* kNoise = "noise";

  static void add_output(const MetricOutput& output, MetricState& state) {
    const Tensor own = dense_floats(output.value);
    const Tensor original = dense_floats(output.reference);
    const std::span<const float> values = own.values<float>();
    const std::span<const float> reference = original.values<float>();
    const Counted counted(output.valid, own.shape());
    double signal = 0;
    double noise = 0;
    int64_t count = 0;
    for (size_t index = 0; index < values.size(); ++index) {
      const double expected = reference[index];
      if (!counted[index] || !std::isfinite(expected)) continue;
      const double error = values[index] - expected;
      signal += expected * expected;
      noise += error * error;
      ++count;
    }
    state.sums[kSignal].add(signal);
    state.sums[kNoise].add(noise);
    state.counts[kCount] += count;
  }
};

// The mean over vectors: each token's in [B, T, C], and otherwise each sample's.
class Cosine final : public Metric {
 public:
  using Metric::Metric;

  void add(const MetricInput& batch, MetricState& state) const override {
    const MetricOutput& output = batch.output();
    if (!is_comparable(output, state) || output.value.size() == 0) return;
    const Tensor own = dense_floats(output.value);
    const Tensor original = dense_floats(output.reference);
    const std::span<const float> values = own.values<float>();
    const std::span<const float> reference = original.values<float>();
    const Counted counted(output.valid, own.shape());
    const size_t length = vector_length(own, batch.samples);
    for (size_t start = 0; start < values.size(); start += length) {
      Products products;
      for (size_t index = start; index < start + length; ++index) {
        if (counted[index] && std::isfinite(reference[index])) {
          products.add(values[index], reference[index]);
        }
      }
      if (products.terms == 0) continue;
      state.sums[kSum].add(products.cosine());
      ++state.counts[kCount];
    }
  }

  void warn(const MetricState& state) const override {
    warn_of_incomparable(options().name, state);
  }

  double result(const MetricState& state) const override {
    return average(state.sum(kSum), state.count(kCount));
  }

 private:
  struct Products {
    double cross = 0;
    double own = 0;
    double original = 0;
    int64_t terms = 0;

    void add(double value, double reference) {
      cross += value * reference;
      own += value * value;
      original += reference * reference;
      ++terms;
    }

    // A zero vector is like another zero vector, and like nothing else; nor is one with a NaN.
    double cosine() const {
      if (own == 0 && original == 0) return 1;
      const double ratio = cross / std::sqrt(own * original);
      return std::isnan(ratio) ? 0 : std::clamp(ratio, -1.0, 1.0);
    }
  };

  static size_t vector_length(const Tensor& output, int64_t samples) {
    if (output.rank() == 3 && output.dim(-1) > 1) return output.dim(-1);
    if (output.rank() > 0 && output.dim(0) == samples) return output.size() / samples;
    return output.rank() == 2 ? output.dim(-1) : output.size();
  }
};

// The mean of each value's error, squared or not.
class RegressionError final : public Metric {
 public:
  RegressionError(const MetricOptions& options, bool squared)
      : Metric(options), squared_(squared) {}

  void add(const MetricInput& batch, MetricState& state) const override {
    const MetricOutput& output = batch.output();
    if (without_ones(output.value.shape()) != without_ones(batch.labels.shape())) {
      throw InputError(
          "labels of shape {} do not fit output '{}' of shape {}: each value needs a label; name "
          "the right ones with the metric's `output` and `labels`",
          to_string(batch.labels.shape()), output.name, to_string(output.value.shape()));
    }
    const std::vector<double> values = output.value.to_vector<double>();
    double total = 0;
    int64_t count = 0;
    for_each_label(batch, Counted(output.valid, output.value.shape()),
                   [&](size_t index, double label) {
                     const double error = values[index] - label;
                     total += squared_ ? error * error : std::abs(error);
                     ++count;
                   });
    state.sums[kSum].add(total);
    state.counts[kCount] += count;
  }

  double result(const MetricState& state) const override {
    if (state.count(kCount) == 0) return kNotANumber;
    const double mean = average(state.sum(kSum), state.count(kCount));
    if (std::isnan(mean)) return HUGE_VAL;  // a prediction was NaN or infinite
    return squared_ ? std::sqrt(mean) : mean;
  }

  void check_labels(const MetricInput& /*example*/, const MetricInput& batch,
                    MetricState& /*seen*/) const override {
    for_each_label(batch, Counted(batch, batch.labels.shape()), [](size_t, double) {});
  }

 private:
  template <typename Visit>
  void for_each_label(const MetricInput& batch, const Counted& counted, const Visit& visit) const {
    const std::vector<double> labels = batch.labels.to_vector<double>();
    const std::optional<int64_t> ignored = options().ignore_label;
    for (int64_t index = 0; index < std::ssize(labels); ++index) {
      const double label = labels[index];
      if (!counted[index] || (ignored && label == static_cast<double>(*ignored))) continue;
      if (!std::isfinite(label)) {
        throw LabelError(index * batch.samples / std::ssize(labels),
                         fmt::format("the label is {}; remove the sample, or mark missing values "
                                     "with a whole number and name it in `ignore_label`",
                                     label));
      }
      visit(index, label + static_cast<double>(options().label_offset));
    }
  }

  bool squared_;
};

}  // namespace

std::unique_ptr<Metric> make_sqnr(const MetricOptions& options) {
  return std::make_unique<Sqnr>(options);
}
std::unique_ptr<Metric> make_cosine(const MetricOptions& options) {
  return std::make_unique<Cosine>(options);
}
std::unique_ptr<Metric> make_rmse(const MetricOptions& options) {
  return std::make_unique<RegressionError>(options, true);
}
std::unique_ptr<Metric> make_mae(const MetricOptions& options) {
  return std::make_unique<RegressionError>(options, false);
}

}  // namespace wring
