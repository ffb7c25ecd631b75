#pragma once

#include <vector>

#include "core/graph/number_format.h"

namespace wring {

// Levels are magnitudes an eighth of an octave apart, over all of float32's range. Level 0 is zero.
inline constexpr int64_t kLevelCount = 2033;
// The nearest level to each of the float32 `values`, as int64.
Tensor nearest_levels(const Tensor& values);
float magnitude_of_level(int64_t level);

// Bytes that index a codebook of `magnitudes` and then their negatives, with no scales. Those are
// at most 128 levels, ascending from 0.
NumberFormat logarithmic_format(const std::vector<float>& magnitudes);

}  // namespace wring
