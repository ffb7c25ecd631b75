#pragma once

#include <cstdint>
#include <string>

// What a method says of its work, for the report.
namespace wring {

// What a step did to one layer, or why it did nothing.
struct LayerOutcome {
  std::string name;
  std::string op;
  bool compressed = false;
  std::string detail;  // "8-bit weights, 8-bit activations", or the reason
};

// The grid that an activation was given.
struct TensorOutcome {
  std::string name;
  double observed_min = 0;
  double observed_max = 0;
  double scale = 0;
  int64_t zero_point = 0;
  int64_t non_finite = 0;
};

}  // namespace wring
