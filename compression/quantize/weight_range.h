#pragma once

#include <optional>

#include "compression/effect/fidelity.h"
#include "compression/quantize/quantization.h"

// What it costs to hold 8-bit weights to half their range, as CPUs without VNNI need.
namespace wring {

// A collective. Quantizes once more with the full range, and gives a table for the step's outcome.
// `noise` is what `check` has found for `options`. Absent unless the target has such a twin, the
// weights are rounded to the nearest, and the model is small or the recipe has `eval`.
std::optional<OutcomeTable> try_full_weight_range(const Calibration& calibration,
                                                  QuantizeOptions options, const Fidelity& check,
                                                  double noise);

// In dB, by that table; absent if the step has none. The result's `final_noise` may be more than
// the step's own, from other steps and from clipping new samples.
std::optional<double> gain_from_full_weight_range(const StepOutcome& outcome, double final_noise);

}  // namespace wring
