#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compression/effect/probe_samples.h"
#include "compression/step.h"
#include "quant/effect/judged.h"
#include "quant/effect/rounding_sites.h"

// Passes back through a float model, which measure all of a step's roundings at once. Each is a
// collective, whose result is the same at any number of ranks.
namespace wring {

// The Weigh of post_training.h.
WeightsByTensor weigh_values(const QuantizedModel& sketch,
                             const std::map<std::string, double>& magnitudes,
                             const ProbeSamples& samples, const StepContext& context);

// A brief look is enough to rank the worst roundings, and a close one to choose among all.
enum class EffectLook : uint8_t { kBrief, kClose };

// Each site's share of the sum, over `judged`, of the squared error in a sample times its entry of
// `importance`. A site that no gradient reaches is tried by itself instead.
std::vector<SiteEffect> measure_effects(const Model& floats, const std::vector<RoundingSite>& sites,
                                        const std::vector<JudgedTensor>& judged,
                                        const std::vector<double>& importance,
                                        const ProbeSamples& samples, EffectLook look,
                                        const StepContext& context);

}  // namespace wring
