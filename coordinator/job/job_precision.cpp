#include "coordinator/job/job_precision.h"

#include <algorithm>
#include <cmath>

#include "coordinator/job/job.h"
#include "core/base/log.h"
#include "core/files/language/architecture.h"
#include "core/runtime/cost.h"
#include "core/runtime/executor.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "worker/comm/team.h"
#include "worker/pass/language_model.h"

namespace wring {
namespace {

// A smaller model's time goes on other things than products.
constexpr int64_t kFewestParametersThatGain = 2'000'000;
constexpr double kLeastDecibels = 30;

bool is_close(const Tensor& rounded, const Tensor& exact) {
  if (rounded.shape() != exact.shape()) return false;
  const Tensor signal = cast(exact, DType::kFloat32);
  const double noise = sum_of_squares(cast(rounded, DType::kFloat32) - signal).item<double>();
  return noise <= sum_of_squares(signal).item<double>() * std::pow(10, -kLeastDecibels / 10);
}

// Some models need more than eight bits of an operand, as for a small change in a large input.
bool bears_bfloat16(const Job& job) {
  if (language::architecture_of(job.model)) return true;
  if (!job.data.trial) return false;
  const Executor executor(with_head_in_pieces(job.model), job.worker.device(), {},
                          WeightCopies::kPerUse);
  const PrecisionScope narrow(Precision::kBFloat16);
  if (std::ranges::equal(executor.run(job.data.trial->inputs), job.data.trial->outputs, is_close)) {
    return true;
  }
  log_info("products stay float32, since bfloat16 would change this model's outputs");
  return false;
}

}  // namespace

Precision choose_precision(const Job& job) {
  if (const std::string& named = job.recipe.hardware.precision; named != "auto") {
    return named == "bfloat16" ? Precision::kBFloat16 : Precision::kFloat32;
  }
  const bool is_of_use =
      std::ranges::any_of(job.plans, &StepPlan::trains) || language::architecture_of(job.model) ||
      (is_language_model(job.model) && std::ranges::any_of(job.plans, &StepPlan::packs));
  const bool gains = is_of_use && !job.plans.empty() && job.worker.device().has_bfloat16() &&
                     count_parameters(job.model) >= kFewestParametersThatGain;
  int64_t stays_exact = gains && bears_bfloat16(job) ? 0 : 1;
  job.team.max({&stays_exact, 1});
  return stays_exact != 0 ? Precision::kFloat32 : Precision::kBFloat16;
}

}  // namespace wring
