#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/graph/graph.h"
#include "core/stats/tensor_stats.h"
#include "quant/formats/grid.h"
#include "quant/formats/value_weights.h"

namespace wring {

using StatsByTensor = std::map<std::string, TensorStats>;

using WeightsByTensor = std::map<std::string, ValueWeights>;

// One pass of a model over the calibration data. While a step is only planned, it gives nothing.
using Collect = std::function<StatsByTensor(const Model&, const std::vector<StatsRequest>&)>;

// What the report is to say of a layer, by its name.
using Remarks = std::map<std::string, std::string>;

// Calls `task` with each number below `count`, on any rank and thread, and returns all the results.
using Divide = std::function<std::vector<Tensors>(const std::string& activity, int64_t count,
                                                  const std::function<Tensors(int64_t)>& task)>;

// The Divide of one thread.
inline std::vector<Tensors> in_turn(const std::string& /*activity*/, int64_t count,
                                    const std::function<Tensors(int64_t)>& task) {
  std::vector<Tensors> results(count);
  for (int64_t number = 0; number < count; ++number) results[number] = task(number);
  return results;
}

// All that a calibrator's choice depends on, beside the statistics.
struct RangeQuestion {
  std::string calibrator;
  int bits = 0;
  Symmetry symmetry = Symmetry::kAsymmetric;
  double percentile = 0;
  Interval relevant;

  bool operator==(const RangeQuestion&) const = default;
};

// What is known of a model's activations, by tensor.
struct Observations {
  StatsByTensor stats;
  std::map<std::string, int64_t> channel_axes;  // along which their channels were counted
  WeightsByTensor weights;                      // for the calibrator `auto`
  std::map<std::string, Interval> ranges;       // that are settled, and need no calibrator
  std::map<std::string, std::pair<RangeQuestion, Interval>> answers;  // that were found ahead

  // Null unless the tensor's channels were counted along `axis`.
  const TensorStats* by_channel(const std::string& tensor, int64_t axis) const {
    const auto counted = channel_axes.find(tensor);
    return counted != channel_axes.end() && counted->second == axis ? &stats.at(tensor) : nullptr;
  }
};

}  // namespace wring
