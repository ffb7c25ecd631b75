#pragma once

#include "compression/step.h"
#include "quant/options.h"

namespace wring {

// The SQNR, in dB, that `quantize` repairs a model to. It leaves 2 dB for new data to keep 20.
inline constexpr double kUsualFidelity = 22;

// A collective. Quantizes `model`, checks it on calibration samples, and while it is under
// `fidelity`, treats what harms it most. What the options say that the user gave stays as it is.
StepOutcome quantize_faithfully(Model& model, const QuantizeOptions& options, double fidelity,
                                const StepContext& context);

}  // namespace wring
