#pragma once

#include <vector>

#include "core/stats/layer_moments.h"

namespace wring {

// Scores the inputs of a layer, in runs of `unit_width`, by the mean squared error of its output,
// summed over the outputs. The lowest n scores add up to the error of losing those n units.
//
// If the layer `is_refitted`, units go one after another, each time that which the others can best
// stand in for. So of two that say the same, one scores little and the other much. `weight` is
// [outputs, inputs]. With no rows in the moments, all scores are 0.
std::vector<double> elimination_scores(const Tensor& weight, const LayerMoments& moments,
                                       int64_t unit_width, bool is_refitted);

}  // namespace wring
