#pragma once

#include <memory>
#include <string>
#include <vector>

#include "compression/step.h"

namespace wring {

struct StoredTable;

struct NamedStep {
  std::string kind;
  std::string name;
  std::unique_ptr<Step> step;
  std::optional<Settings> settings;  // if it is from a recipe
};

struct StepRecord {
  std::string kind;
  std::string name;
  double seconds = 0;
  StepOutcome outcome;
  bool is_reused = false;             // from an earlier run's checkpoint
  std::vector<std::string> warnings;  // that it logged
};

// Checks every step against the model that it will meet, with no data, and leaves `model` with the
// structure that the last will give it. Throws InputError.
std::vector<StepPlan> plan_steps(Model& model, const std::vector<NamedStep>& steps,
                                 const Target& target);

// Tries each step that trains on its first batch, in the same way. Throws InputError.
void rehearse_steps(Model model, const std::vector<NamedStep>& steps, const StepContext& context);

// Whether training went wrong in the step, which then gave its last good state.
bool has_failed(const StepRecord& record);

// A collective.
StepRecord run_step(Model& model, const NamedStep& entry, const StepContext& context);

// The model in standard operators, in the form that `target` runs best: ready to save, once
// the caller has filled in what `unfilled` receives; see lower_tables.
Model deployable(Model model, const Target& target, std::vector<StoredTable>* unfilled = nullptr);

// Whether the model holds ONNX's or a runtime's quantized operators.
bool is_quantized(const Model& model);

}  // namespace wring
