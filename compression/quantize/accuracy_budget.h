#pragma once

#include <string>
#include <vector>

#include "compression/quantize/remedies.h"
#include "compression/step.h"

namespace wring {

struct AccuracyBudget {
  double max_drop;       // on the scoring data, from the model that the step is given
  double max_float = 1;  // the share of multiply-adds that the search may return to float
  std::vector<const Remedy*> remedies;
  int64_t sensitivity_samples;
  bool reports_sensitivity;  // even if no layer has to be raised
};

// A collective. Quantizes `model`, changing `options` as little as it can until the budget holds:
// first by the remedies, then by raising the most sensitive layers to 8 bits, and then to float.
// The result is exactly what the options that it settled on give with no search.
StepOutcome quantize_within(const AccuracyBudget& budget, const QuantizeOptions& options,
                            Model& model, const StepContext& context);

}  // namespace wring
