#include "compression/step.h"

#include "compression/distill_step.h"
#include "compression/prune_step.h"
#include "compression/quantize_embeddings_step.h"
#include "compression/quantize_step.h"
#include "compression/quantize_weights_step.h"
#include "compression/search_step.h"
#include "compression/sparsify_step.h"
#include "compression/subnet_step.h"
#include "compression/train_step.h"
#include "core/base/text.h"

namespace wring {
namespace {

struct StepKind {
  std::string kind;
  std::unique_ptr<Step> (*make)(const Settings&, const Target&);
};

const std::vector<StepKind>& registry() {
  static const std::vector<StepKind> kKinds{{"prune", make_prune_step},
                                            {"quantize", make_quantize_step},
                                            {"quantize_embeddings", make_quantize_embeddings_step},
                                            {"quantize_weights", make_quantize_weights_step},
                                            {"train", make_train_step},
                                            {"distill", make_distill_step},
                                            {"sparsify", make_sparsify_step},
                                            {"subnet", make_subnet_step},
                                            {"search", make_search_step}};
  return kKinds;
}

}  // namespace

std::vector<std::string> step_kinds() {
  std::vector<std::string> kinds;
  for (const StepKind& entry : registry()) kinds.push_back(entry.kind);
  return kinds;
}

std::unique_ptr<Step> make_step(const std::string& kind, const Settings& settings,
                                const Target& target) {
  for (const StepKind& entry : registry()) {
    if (entry.kind == kind) return entry.make(settings, target);
  }
  settings.fail("there is no such step; " + suggest(kind, step_kinds()));
}

}  // namespace wring
