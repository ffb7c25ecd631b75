#pragma once

#include <memory>
#include <optional>
#include <string>

#include "compression/effect/probe_samples.h"
#include "compression/effect/stray_samples.h"
#include "compression/step.h"
#include "quant/ptq/post_training.h"

// Post-training quantization with its passes over the data, for the steps that build on it.
namespace wring {

// Passes over the context's calibration data, and tasks that are dealt among the ranks.
Collect over_calibration_data(const StepContext& context);
Divide among_ranks(Worker& worker);

// The passes over the calibration data, after which a model can be quantized in many ways.
class Calibration {
 public:
  // A collective. With Reuse::kNone, finish() must be given these same options.
  Calibration(Model model, const QuantizeOptions& options, const StepContext& context, Reuse reuse);
  Calibration(const Calibration&) = delete;
  Calibration& operator=(const Calibration&) = delete;

  // A collective, after which finish() also takes these options, which differ in what they smooth.
  void observe_for(const QuantizeOptions& options);

  // Runs no model, and threads may call it at once. See PostTrainingQuantization::finish().
  QuantizedModel finish(const QuantizeOptions& options) const { return method_.finish(options); }
  // The same as a collective, which divides the work.
  QuantizedModel finish_together(const QuantizeOptions& options) const;
  // That, and then the roundings that are solved.
  QuantizedModel quantize(const QuantizeOptions& options) const;

  // The float model that was calibrated: simplified and equalized, with its nodes' names kept.
  const Model& float_model() const { return method_.calibration_model(); }
  Selection<LayerSettings> selection(const QuantizeOptions& options) const {
    return method_.selection(options);
  }

  // The step's, but that its calibration data lacks any stray samples.
  const StepContext& context() const { return context_; }
  // Of the ordinary samples. The first call is not for several threads at once.
  const ProbeSamples& samples() const { return samples_for(float_model()); }

 private:
  StatsByTensor collect(const Model& model, const std::vector<StatsRequest>& requests);
  const ProbeSamples& samples_for(const Model& model) const;

  OddSamples odd_;
  std::unique_ptr<Dataset> without_strays_;  // null if there are none
  StepContext context_;
  bool looks_for_strays_;                      // after the next pass
  mutable std::unique_ptr<Dataset> ordinary_;  // without any odd samples
  mutable std::optional<ProbeSamples> samples_;
  PostTrainingQuantization method_;
};

// A collective: every stage that `options` asks for.
QuantizedModel quantize(Model model, const QuantizeOptions& options, const StepContext& context);

// Throws the InputError for a step that leaves all these layers alone.
[[noreturn]] void refuse_idle_step(const std::vector<LayerOutcome>& layers,
                                   const std::string& where);

// Step::plan() for quantize(). `where` is the step's place in the recipe.
StepPlan plan_quantization(Model& model, const QuantizeOptions& options, const Target& target,
                           const std::string& where);

// Moves the result into `model`, and returns the step's account of it.
StepOutcome adopt(QuantizedModel result, Model& model);

}  // namespace wring
