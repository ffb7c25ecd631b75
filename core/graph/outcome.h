#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What a method says of its work, for the report.
namespace wring {

// What a step did to one layer, or why it did nothing.
struct LayerOutcome {
  std::string name;
  std::string op;
  bool compressed = false;
  std::string detail;  // "8-bit weights, 8-bit activations", or the reason
  // What rounding to the nearest code does to its operands: the squared error over their energy.
  std::optional<double> input_noise;
  std::optional<double> weight_noise;
};

// An activation's values in the calibration data, and what its grid does to them.
struct ValueProfile {
  std::vector<int64_t> counts;  // in equal bins, from the least value to the greatest
  double clipped = 0;           // the share that lies over half a step outside the grid
  std::optional<double> noise;  // as in LayerOutcome; absent if every value is zero
};

// The grid that an activation was given.
struct TensorOutcome {
  std::string name;
  double observed_min = 0;
  double observed_max = 0;
  double scale = 0;
  int64_t zero_point = 0;
  int64_t non_finite = 0;
  double low = 0;  // the values of its first and last codes
  double high = 0;
  std::optional<ValueProfile> profile;  // absent if it was smoothed after being counted
};

}  // namespace wring
