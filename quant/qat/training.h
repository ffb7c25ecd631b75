#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/runtime/training_problem.h"

namespace wring {

// How the grids of a quantized model follow its training. By default they start as they are given.
struct QatOptions {
  std::string weight_ranges = "lsq";      // one of weight_range_names()
  std::string activation_ranges = "lsq";  // one of activation_range_names()
  double moving_rate = 0.9;               // of moving_average_abs_max
  int64_t window_size = 10000;            // of range_abs_max, in steps

  // For weights that are drawn afresh, of which the given grids say nothing.
  static QatOptions following_extremes() {
    return {"channel_wise_abs_max", "moving_average_abs_max"};
  }
  bool operator==(const QatOptions&) const = default;
};

std::vector<std::string> weight_range_names();
std::vector<std::string> activation_range_names();

// Adds a TrainingNode for each quantizer of `problem.model` whose grid may move, and the parameters
// that learned grids need, with their constants. Does nothing if the model has no quantizer.
//
// Call it once `problem.parameters` lists the weights to train: the quantizer of any other constant
// keeps its grid. So does that of an activation which only layers that are `frozen` read. Scales
// and zero points must not be among the parameters.
void add_quantizer_training(TrainingProblem& problem, const QatOptions& options,
                            const std::function<bool(const Node&)>& frozen);

}  // namespace wring
