#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compression/quantize/quantization.h"
#include "compression/scoring.h"

namespace wring {

// Errors are squared, over the energy of the float tensor.
struct LayerSensitivity {
  std::string name;
  std::string op;
  std::optional<double> own_noise;  // in its output, from rounding its operands
  double output_noise = 0;          // in the model's outputs, when it alone is quantized
};

// Tries each quantized layer by itself, on a few of the scoring samples.
class SensitivityAnalysis {
 public:
  // A collective. `model` is the one to be quantized. The references must outlive this object.
  SensitivityAnalysis(const Model& model, int64_t samples, const StepContext& context);

  // A collective, which calibrates nothing; the layers are tried side by side. The most harmful
  // comes first. An operator that is quantized only because its neighbours are is left out.
  std::vector<LayerSensitivity> measure(const Calibration& calibration,
                                        const QuantizeOptions& options) const;

 private:
  std::set<std::string> nodes_;
  std::unique_ptr<Dataset> samples_;
  StepContext context_;
  Scoring scoring_;
};

void record_sensitivity(const std::vector<LayerSensitivity>& layers, StepOutcome& outcome);

}  // namespace wring
