#pragma once

#include <cstdint>
#include <map>

#include "core/stats/metric.h"

namespace wring {

// What one metric gathered of two models, kept apart for up to 1,024 runs of consecutive samples,
// so that leaving out one run at a time shows how uncertain the difference of their scores is. It
// merges exactly, as MetricState does.
class PairedBlocks {
 public:
  explicit PairedBlocks(int64_t samples = 0) : samples_(samples) {}

  // The two models' inputs to `metric` for one batch. `baseline` is null if its score is a
  // constant.
  void add(const Metric& metric, const MetricInput* baseline, const MetricInput& compressed);

  // `other` saw other batches.
  void merge(PairedBlocks other);

  // Half the width of the 95% confidence interval of the difference. NaN if there are too few
  // samples to tell, or if a score is not finite.
  double margin(const Metric& metric) const;

  struct Pair {
    MetricState baseline;
    MetricState compressed;

    void merge(Pair other);
    template <typename Archive>
    void serialize(Archive& archive) {
      archive(baseline, compressed);
    }
  };

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(samples_, blocks_);
  }

 private:
  int64_t samples_;
  std::map<int64_t, Pair> blocks_;
};

}  // namespace wring
