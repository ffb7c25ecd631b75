#pragma once

#include "compression/prune/prune_settings.h"
#include "compression/step.h"

// The `prune` step on a language model, in shapes that its config.json can state.
namespace wring {

// Absent if the model is to be pruned group by group instead: it is no language model, or no longer
// has the form of one, or the settings speak of single groups. Throws InputError if they then name
// sizes, or if its weights are packed.
std::optional<language::LanguageModel> language_model_to_prune(const Model& model,
                                                               const PruneSettings& settings);

// As Step's. `model` receives the result.
StepPlan plan_language_pruning(const language::LanguageModel& whole, const PruneSettings& settings,
                               Model& model);
StepOutcome prune_language_model(const language::LanguageModel& whole,
                                 const PruneSettings& settings, const StepContext& context,
                                 Model& model);

}  // namespace wring
