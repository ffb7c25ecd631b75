#pragma once

#include "compression/prune/prune_repair.h"
#include "prune/language_sizes.h"

namespace wring {

struct SurveyOptions {
  // Parts that are not measured score 0. Experts go with channels.
  bool heads = true;
  bool channels = true;
  bool is_repaired = true;
  RepairOptions repair;
};

// A collective: one sweep, with no gradients. A score is the squared error that a loss would put
// into a token's residual stream, as a share of that stream, on average; so all are comparable.
// `graph` is what build_graph makes of `model`.
std::vector<BlockScores> survey_blocks(const language::LanguageModel& model, const Model& graph,
                                       const SurveyOptions& options, const Dataset& data,
                                       Worker& worker);

}  // namespace wring
