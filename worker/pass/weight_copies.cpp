#include "worker/pass/weight_copies.h"

#include "core/runtime/cost.h"
#include "worker/pass/language_model.h"

namespace wring {

WeightCopies choose_copies(const Model& model, const Dataset& data) {
  constexpr int64_t kBatchesThatRepayNone = 2;
  constexpr int64_t kMostParametersKept = 100'000'000;
  constexpr int64_t kMostParametersKeptForFewRows = 500'000'000;
  constexpr int64_t kRowsThatRepayACopy = 256;
  if (data.batch_count() <= kBatchesThatRepayNone || is_language_model(model))
    return WeightCopies::kPerUse;
  const int64_t parameters = count_parameters(model);
  if (parameters <= kMostParametersKept) return WeightCopies::kKept;
  if (parameters > kMostParametersKeptForFewRows) return WeightCopies::kPerUse;
  // Each integer is a token, and so a row of every product; floats have a row's features last.
  const Batch first = data.read(0);
  for (const auto& [name, input] : first.inputs) {
    const int64_t width = is_floating(input.dtype()) && input.rank() > 0 ? input.dim(-1) : 1;
    if (input.size() >= kRowsThatRepayACopy * width) return WeightCopies::kPerUse;
  }
  return WeightCopies::kKept;
}

}  // namespace wring
