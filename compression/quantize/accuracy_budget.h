#pragma once

#include <string>
#include <vector>

#include "compression/step.h"
#include "quant/options.h"

namespace wring {

struct AccuracyBudget {
  double max_drop;       // on the scoring data, from the model that the step is given
  double max_float = 1;  // the share of multiply-adds that the search may return to float
  std::vector<std::string> remedies;  // some of remedy_names()
};

// A collective. Quantizes `model`, changing `options` as little as it can until the budget holds:
// first by the remedies, then by a repair.
// The result is exactly what the options that it settled on give with no search.
StepOutcome quantize_within(const AccuracyBudget& budget, const QuantizeOptions& options,
                            Model& model, const StepContext& context);

}  // namespace wring
