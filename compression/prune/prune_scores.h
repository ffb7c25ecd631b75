#pragma once

#include "compression/prune/prune_settings.h"
#include "compression/step.h"

namespace wring {

// The settings' criterion, or else the best one that needs no more than there is.
Criterion choose_criterion(const PruneSettings& settings, bool has_data);

struct ScoredUnits {
  Criterion criterion;
  UnitScores scores;
};

// A collective. Where a criterion that the settings left open needs gradients that the model lacks,
// it goes by the weights. Groups that are excluded, and units that are already masked, score 0.
ScoredUnits score_for_pruning(const Model& model, const ChannelGroups& groups,
                              const PruneSettings& settings, const StepContext& context);

}  // namespace wring
