#include "compression/pipeline.h"

#include "core/base/stopwatch.h"
#include "core/files/onnx.h"
#include "core/graph/packed/activation_rounding.h"
#include "core/graph/packed/packing.h"
#include "quant/lower/qdq.h"
#include "quant/tables/embedding_lowering.h"
#include "quant/target.h"

namespace wring {
namespace {

// Steps then see the model as it would be written, and may quantize such weights anew.
void keep_to_target(Model& model, const Target& target) {
  unpack_to_floats(model, target.packing.types);
  if (!target.packing.rounds_activations) remove_activation_rounding(model);
}

}  // namespace

std::vector<StepPlan> plan_steps(Model& model, const std::vector<NamedStep>& steps,
                                 const Target& target) {
  std::vector<StepPlan> plans;
  plans.reserve(steps.size());
  if (!steps.empty()) keep_to_target(model, target);
  for (const NamedStep& entry : steps) plans.push_back(entry.step->plan(model, target));
  return plans;
}

void rehearse_steps(Model model, const std::vector<NamedStep>& steps, const StepContext& context) {
  keep_to_target(model, context.target);
  for (const NamedStep& entry : steps) {
    entry.step->rehearse(model, context);
    entry.step->plan(model, context.target);
  }
}

bool has_failed(const StepRecord& record) {
  return record.outcome.training && !record.outcome.training->failure.empty();
}

StepRecord run_step(Model& model, const NamedStep& entry, const StepContext& context) {
  const Stopwatch clock;
  keep_to_target(model, context.target);
  StepOutcome outcome = entry.step->run(model, context);
  return {entry.kind, entry.name, clock.seconds(), std::move(outcome)};
}

Model deployable(Model model, const Target& target, std::vector<StoredTable>* unfilled) {
  if (target.takes_packed_weights()) return model;
  lower_packed_weights(model, target.packing.has_packed_operators);
  lower_to_qdq(model, target);
  lower_tables(model, target, unfilled);
  return model;
}

bool is_quantized(const Model& model) { return !find_quantized_operator(model).empty(); }

}  // namespace wring
