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
  std::map<std::string, PlacedTensor> placed;  // the activations that got quantizers
  NamedTensors bias_changes;                   // as in Decisions
  std::vector<TensorOutcome> tensors;          // the activations that were calibrated
  Model float_model;  // what the quantizers were put into, with no bias corrected
  // The layers that ask for another rounding, and so far have the nearest.
  std::map<std::string, RoundingMethod> awaiting_rounding;
};

// Measures what errors in the values of a sketch's activations do to the outputs. It is given the
// greatest magnitude of each that is asked about.
using Weigh = std::function<WeightsByTensor(const QuantizedModel& sketch,
                                            const std::map<std::string, double>& magnitudes)>;

// Which options a calibration is to serve, beside its own.
enum class Reuse : uint8_t {
  kNone,
  // Any that quantize no more layers: other bits, calibrators, overrides, `smooth` and
  // `bias_correction`, and further exclusions. `dynamic` and `equalize` stay as they were, and
  // `calibrator: auto` is `mse` for a tensor that was not measured.
  kOtherOptions,
};

// A calibrated model, which can be quantized in many ways. Threads may share it.
class PostTrainingQuantization {
 public:
  // Makes every pass over the data, with `collect`. Throws InputError if the options name what the
  // model lacks, or if the data is never finite.
  PostTrainingQuantization(Model model, const QuantizeOptions& options, const Target& target,
                           Reuse reuse, const Collect& collect, const Divide& divide = in_turn,
                           const Weigh& weigh = {});

  const Model& calibration_model() const { return model_; }
  // Patterns match the nodes as the user knows them, and any that simplifying has added.
  Selection<LayerSettings> selection(const QuantizeOptions& options) const {
    return {named_, options};
  }

  // One more pass, for the channels' spreads that these options smooth by, if it lacks any.
  void observe_for(const QuantizeOptions& options, const Collect& collect);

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
