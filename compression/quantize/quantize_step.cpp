#include "compression/quantize/quantize_step.h"

#include <algorithm>

#include "compression/quantize/accuracy_budget.h"
#include "compression/quantize/faithful_quantization.h"
#include "compression/quantize/layer_sensitivity.h"
#include "compression/quantize/quantize_settings.h"
#include "core/base/error.h"
#include "core/settings/settings_checks.h"

namespace wring {
namespace {

// What the step does beyond quantizing as it is told.
struct Analysis {
  std::optional<AccuracyBudget> budget;
  std::optional<int64_t> sensitivity_samples;
  std::optional<double> fidelity;
};

std::optional<double> read_fidelity(const Settings& value) {
  if (!value.is_flag()) return value.real();
  return value.flag() ? std::optional(kUsualFidelity) : std::nullopt;
}

Analysis read_analysis(const Settings& keys, const QuantizeOptions& options) {
  const bool has_budget = keys["max_drop"].present();
  if (!has_budget) {
    refuse_keys(keys, {"max_float", "remedies"},
                "this serves only `max_drop`; add that, or remove this");
  }
  if (has_budget) refuse_other_types(keys["max_drop"], options);
  if (has_budget || options.dynamic) {
    refuse_keys(keys, {"repair"},
                has_budget ? "`max_drop` says how far to repair; remove one of them"
                           : "`activations: dynamic` reads no data to check on; remove this");
  }
  const auto fidelity =
      has_budget || options.dynamic ? std::nullopt : read_fidelity(keys["repair"]);
  const bool reports = keys["sensitivity"].flag();
  if (!has_budget && !reports) {
    refuse_keys(keys, {"sensitivity_samples"},
                "this serves only `max_drop` and `sensitivity: true`; add one, or remove this");
    return {.fidelity = fidelity};
  }
  if (!options.ties.empty() || !options.scales.empty()) {
    keys[options.ties.empty() ? "scales" : "tie"].fail(
        "`max_drop` and `sensitivity` leave layers float, whose tensors this may name; remove one "
        "of them");
  }
  const int64_t samples = keys["sensitivity_samples"].integer();
  if (!has_budget) return {.sensitivity_samples = samples, .fidelity = fidelity};
  return {.budget = {{keys["max_drop"].real(), read_share(keys["max_float"]),
                      read_choices(keys["remedies"])}},
          .sensitivity_samples = reports ? std::optional(samples) : std::nullopt};
}

void add_sensitivity(const Model& given, const QuantizeOptions& options, int64_t samples,
                     const StepContext& context, StepOutcome& outcome) {
  const Calibration calibration(given, options, context, Reuse::kNone);
  const std::vector<LayerSensitivity> layers =
      SensitivityAnalysis(given, samples, context).measure(calibration, options);
  record_sensitivity(layers, outcome);
  if (layers.empty()) return;
  outcome.summary += fmt::format("{}the most sensitive, {}, alone leaves {:.1f} dB",
                                 outcome.summary.empty() ? "" : "; ", layers.front().name,
                                 decibels(layers.front().output_noise));
}

class QuantizeStep : public Step {
 public:
  QuantizeStep(const Settings& settings, const Target& target)
      : options_(read_quantize_options(settings, target)),
        analysis_(read_analysis(settings, options_)),
        where_(settings.where()) {}

  StepPlan plan(Model& model, const Target& target) const override {
    StepPlan plan = plan_quantization(model, options_, target, where_);
    plan.settles = plan.has_budget = analysis_.budget.has_value();
    plan.scores = plan.has_budget || analysis_.sensitivity_samples;
    if (analysis_.budget) {
      plan.summary += fmt::format("; then as many more passes as it takes to meet max_drop {}",
                                  analysis_.budget->max_drop);
    }
    return plan;
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    if (!analysis_.sensitivity_samples) return quantize_model(model, context);
    const Model given = model;
    StepOutcome outcome = quantize_model(model, context);
    add_sensitivity(given, options_, *analysis_.sensitivity_samples, context, outcome);
    return outcome;
  }

 private:
  StepOutcome quantize_model(Model& model, const StepContext& context) const {
    if (analysis_.fidelity)
      return quantize_faithfully(model, options_, *analysis_.fidelity, context);
    if (!analysis_.budget) return adopt(quantize(std::move(model), options_, context), model);
    StepOutcome outcome = quantize_within(*analysis_.budget, options_, model, context);
    for (const char* key :
         {"max_drop", "max_float", "remedies", "sensitivity", "sensitivity_samples"}) {
      outcome.settled[key] = "null";
    }
    if (!options_.dynamic) outcome.settled["repair"] = "false";
    return outcome;
  }

  QuantizeOptions options_;
  Analysis analysis_;
  std::string where_;
};

}  // namespace

std::unique_ptr<Step> make_quantize_step(const Settings& settings, const Target& target) {
  return std::make_unique<QuantizeStep>(settings, target);
}

}  // namespace wring
