#pragma once

#include "compression/prune_settings.h"
#include "compression/step.h"

namespace wring {

struct ScoredUnits {
  Criterion criterion;
  UnitScores scores;
};

// A collective: by the settings' criterion, or else by the best that the model and data allow.
ScoredUnits score_for_pruning(const Model& model, const ChannelGroups& groups,
                              const PruneSettings& settings, const StepContext& context);

// The `prune` step: removes or masks channels and heads, or ends an earlier step's masks.
std::unique_ptr<Step> make_prune_step(const Settings& settings, const Target& target);

}  // namespace wring
