#pragma once

#include <string>
#include <vector>

#include "core/stats/tensor_stats.h"
#include "quant/calibrate/distribution.h"

namespace wring {

struct CalibrationInput {
  const TensorStats& stats;
  const Distribution& values;  // of stats.histogram; not all zero
  NumberFormat format;
  double percentile;                      // in (0, 100]
  const ValueWeights* weights = nullptr;  // if they were measured
};

// Chooses the range of an activation: a pure function of its merged statistics.
struct Calibrator {
  std::string name;
  Interval (*choose)(const CalibrationInput&);
  bool needs_sample_extremes = false;
};

std::vector<std::string> calibrator_names();

// `name` is one of calibrator_names().
const Calibrator& find_calibrator(const std::string& name);

}  // namespace wring
