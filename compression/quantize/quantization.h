#pragma once

#include <string>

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

  // Runs no model, and threads may call it at once. See PostTrainingQuantization::finish().
  QuantizedModel finish(const QuantizeOptions& options) const { return method_.finish(options); }
  // The same as a collective, which divides the work.
  QuantizedModel finish_together(const QuantizeOptions& options, Worker& worker) const;

  // The float model that was calibrated: simplified and equalized, with its nodes' names kept.
  const Model& float_model() const { return method_.calibration_model(); }

 private:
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
