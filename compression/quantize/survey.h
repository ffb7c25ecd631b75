#pragma once

#include "compression/quantize/quantization.h"
#include "quant/effect/ladder.h"

// What a step has rounded, and what its keys leave a repair free to change.
namespace wring {

// Whether a layer's keys leave the step free to range its input at inference time.
bool may_become_dynamic(const LayerSettings& settings, const LadderRules& rules);

// The sites of a quantized model, with all but their effects.
Diagnosed survey(const QuantizedModel& quantized, const QuantizeOptions& options,
                 const Calibration& calibration);

}  // namespace wring
