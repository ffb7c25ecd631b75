#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/graph/outcome.h"
#include "quant/activation_grids.h"
#include "quant/placement.h"

namespace wring {

struct QuantizedModel {
  Model model;  // float weights, with quantizers
  std::vector<LayerOutcome> layers;
  std::map<std::string, Grid> activations;
  std::vector<TensorOutcome> tensors;  // the activations that were calibrated
  Model float_model;                   // what the quantizers were put into, with no bias corrected
  std::set<std::string>
      awaiting_adaround;  // layers that ask for it, and so far have nearest rounding
};

// Which options the statistics are to serve.
enum class Reuse : uint8_t {
  kNone,
  // Any that quantize no more layers: other bits, calibrators, overrides and remedies, and further
  // exclusions. Only `dynamic` must stay as it is.
  kOtherOptions,
};

// Quantizes a model from one pass of statistics: construct it, run calibration_model() to gather
// requests(), and pass the result to finish(). Threads may share it.
class PostTrainingQuantization {
 public:
  // Throws InputError if the options name what the model lacks.
  PostTrainingQuantization(Model model, const QuantizeOptions& options, const Target& target,
                           Reuse reuse);

  const Model& calibration_model() const { return model_; }
  const std::vector<StatsRequest>& requests() const { return requests_; }

  // A layer whose tensors were not among the requests stays float, with that as its reason.
  QuantizedModel finish(const QuantizeOptions& options, const StatsByTensor& stats) const;

  // As finish(), but quickly and with no data: the right structure, and meaningless scales.
  QuantizedModel sketch(const QuantizeOptions& options) const;

 private:
  Target target_;
  Model named_;  // as the user knows it, for patterns; without its constants
  Model model_;
  std::vector<StatsRequest> requests_;
};

}  // namespace wring
