#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/stats/exact_sum.h"

namespace wring {

// What a metric has gathered from some batches. Merging is exact, so it is the same whichever ranks
// and threads saw which batches.
struct MetricState {
  std::map<std::string, int64_t> counts;
  std::map<std::string, ExactSum> sums;
  // Counts by class.
  std::map<std::string, std::map<int64_t, int64_t>> tallies;
  // What no sum can stand for, such as scores to be ranked, keyed by the batch's first sample.
  std::map<int64_t, std::vector<double>> records;

  // These give zero or nothing for a name that was never added to.
  int64_t count(const std::string& name) const;
  double sum(const std::string& name) const;
  std::map<int64_t, int64_t> tally(const std::string& name) const;

  // `other` saw other batches.
  void merge(MetricState other);

  bool operator==(const MetricState&) const = default;
};

}  // namespace wring
