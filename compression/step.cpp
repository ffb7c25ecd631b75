#include "compression/step.h"

#include <algorithm>

#include "compression/prune/prune_step.h"
#include "compression/prune/sparsify_step.h"
#include "compression/prune/subnet_step.h"
#include "compression/quantize/quantize_embeddings_step.h"
#include "compression/quantize/quantize_step.h"
#include "compression/quantize/quantize_weights_step.h"
#include "compression/search/search_step.h"
#include "compression/train/distill_step.h"
#include "compression/train/train_step.h"
#include "core/base/text.h"

namespace wring {
namespace {

struct StepKind {
  std::string kind;
  std::unique_ptr<Step> (*make)(const Settings&, const Target&);
  std::string remedy;
};

const std::vector<StepKind>& registry() {
  static const std::vector<StepKind> kKinds{
      {"prune", make_prune_step,
       "remove less, `exclude` the worst layers, or add a `distill` step"},
      {"quantize", make_quantize_step,
       "give it `max_drop` to find the layers to spare, `exclude` the worst, try `calibrator: "
       "hist` or `activations: dynamic`, or use `quantize_weights`"},
      {"quantize_embeddings", make_quantize_embeddings_step,
       "give it more `bits`, or `exclude` a table"},
      {"quantize_weights", make_quantize_weights_step,
       "give it more `bits`, a smaller `block`, or `rounding: gptq` with calibration data"},
      {"train", make_train_step, "check the labels, train for longer, or lower `learning_rate`"},
      {"distill", make_distill_step, "train for longer, on more data, or lower `learning_rate`"},
      {"sparsify", make_sparsify_step,
       "lower `ratio`, `exclude` the worst layers, or add a `distill` step"},
      {"subnet", make_subnet_step, "keep wider layers, or add a `train` or `distill` step"},
      {"search", make_search_step, "loosen its limit, or add a `distill` step"}};
  return kKinds;
}

}  // namespace

std::vector<std::string> step_kinds() {
  std::vector<std::string> kinds;
  for (const StepKind& entry : registry()) kinds.push_back(entry.kind);
  return kinds;
}

std::string remedy_for(const std::string& kind) {
  return std::ranges::find(registry(), kind, &StepKind::kind)->remedy;
}

std::unique_ptr<Step> make_step(const std::string& kind, const Settings& settings,
                                const Target& target) {
  for (const StepKind& entry : registry()) {
    if (entry.kind == kind) return entry.make(settings, target);
  }
  settings.fail("there is no such step; " + suggest(kind, step_kinds()));
}

}  // namespace wring
