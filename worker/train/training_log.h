#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace wring {

// Losses are means over the optimizer steps since the last point.
struct CurvePoint {
  int64_t iteration = 0;  // optimizer steps done
  double epoch = 0;
  double learning_rate = 0;
  std::optional<double> loss;                         // absent before the first step
  std::vector<std::pair<std::string, double>> terms;  // of the loss, unweighted
  std::optional<double> metric;                       // on the `tune` data
};

struct TrainingLog {
  std::vector<CurvePoint> curve;
  std::string metric;          // the name of the curve's; empty if there is none
  int64_t iterations = 0;      // that were done
  int64_t kept_iteration = 0;  // whose state is the result
  std::string failure;         // why training stopped early; empty if it did not
};

}  // namespace wring
