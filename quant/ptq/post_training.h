#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/graph/outcome.h"
#include "quant/observations.h"
#include "quant/place/placement.h"

namespace wring {

struct QuantizedModel {
  Model model;  // float weights, with quantizers
  std::vector<LayerOutcome> layers;
  std::map<std::string, Grid> activations;
  std::vector<TensorOutcome> tensors;  // the activations that were calibrated
  Model float_model;                   // what the quantizers were put into, with no bias corrected
  // The layers that ask for another rounding, and so far have the nearest.
  std::map<std::string, RoundingMethod> awaiting_rounding;
};

// Which options a calibration is to serve, beside its own.
enum class Reuse : uint8_t {
  kNone,
  // Any that quantize no more layers: other bits, calibrators, overrides, `smooth` and
  // `bias_correction`, and further exclusions. `dynamic` and `equalize` stay as they were, and
  // `calibrator: auto` stands for what it was measured to be, or else for the default.
  kOtherOptions,
};

// A calibrated model, which can be quantized in many ways. Threads may share it.
class PostTrainingQuantization {
 public:
  // Makes every pass over the data, with `collect`. Throws InputError if the options name what the
  // model lacks, or if the data is never finite.
  PostTrainingQuantization(Model model, const QuantizeOptions& options, const Target& target,
                           Reuse reuse, const Collect& collect, const Divide& divide = in_turn);

  const Model& calibration_model() const { return model_; }

  // A layer whose tensors were not calibrated stays float, with that as its reason.
  QuantizedModel finish(const QuantizeOptions& options, const Divide& divide = in_turn) const;

  // As finish(), but quickly and with no data: meaningless scales, and nothing smoothed.
  QuantizedModel sketch(const QuantizeOptions& options) const;

 private:
  Target target_;
  Model named_;  // as the user knows it, for patterns; without its constants
  Model model_;
  Remarks equalized_;
  Observations seen_;
};

}  // namespace wring
