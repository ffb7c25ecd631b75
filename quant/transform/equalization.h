#pragma once

#include <map>
#include <string>

#include "quant/observations.h"
#include "quant/options.h"

namespace wring {

// Cross-layer equalization (Nagel et al., arXiv 1906.04721): rescales each channel between two
// layers until its weights span as much of one layer's range as of the other's. Returns a remark
// for each layer that it changed or could not change, by name.
//
// No result changes. With Equalization::kCalibrated, which calls `collect` once, that holds only
// for inputs that keep near the ranges it saw.
Remarks equalize(Model& model, const QuantizeOptions& options, const Collect& collect);

}  // namespace wring
