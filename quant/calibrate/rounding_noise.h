#pragma once

#include <optional>

#include "core/graph/outcome.h"
#include "core/tensor/histogram.h"
#include "quant/formats/grid.h"

// What a grid costs the values that it is given, for the report. No model is run.
namespace wring {

// The squared error of rounding `weight` to the nearest code, over its energy. Absent for zeros.
std::optional<double> weight_noise(const Tensor& weight, const Quantizer& quantizer);

// `histogram` must hold a finite value. Those outside `relevant` lose nothing by being clipped.
ValueProfile profile_values(const Histogram& histogram, const Grid& grid, Interval relevant);

}  // namespace wring
