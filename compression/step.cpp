#include "compression/step.h"

#include <algorithm>

#include "compression/language/packing_settings.h"
#include "compression/language/packing_step.h"
#include "compression/prune/prune_keys.h"
#include "compression/prune/prune_step.h"
#include "compression/prune/sparsify_step.h"
#include "compression/prune/subnet_step.h"
#include "compression/quantize/quantize_embeddings_step.h"
#include "compression/quantize/quantize_keys.h"
#include "compression/quantize/quantize_step.h"
#include "compression/quantize/quantize_weights_step.h"
#include "compression/search/search_keys.h"
#include "compression/search/search_step.h"
#include "compression/train/distill_step.h"
#include "compression/train/train_keys.h"
#include "compression/train/train_step.h"
#include "core/base/text.h"
#include "quant/target.h"

namespace wring {
namespace {

struct StepKind {
  std::string kind;
  std::unique_ptr<Step> (*make)(const Settings&, const Target&);
  std::vector<KeyTable> (*keys)();
  std::string purpose;  // for the manual
  std::string remedy;
  // In place of `make`, for a target that takes packed weights.
  std::unique_ptr<Step> (*make_packing)(const Settings&, const Target&) = nullptr;
};

std::unique_ptr<Step> make_any_weights_step(const Settings& settings, const Target& target) {
  const bool packs = asks_for_packing(settings, target);
  return (packs ? make_weight_packing_step : make_quantize_weights_step)(settings, target);
}

const std::vector<StepKind>& registry() {
  static const std::vector<StepKind> kKinds{
      {"prune", make_prune_step, prune_keys, "[Removes channels and heads](prune.md).",
       "remove less, `exclude` the worst layers, or add a `distill` step"},
      {"quantize", make_quantize_step, quantize_keys,
       "[Quantizes weights and activations](quantize.md).",
       "give it `max_drop` or a higher `repair`, remove keys that fix its bits or ranges, "
       "`exclude` the worst layers, or use `quantize_weights`",
       make_activation_packing_step},
      {"quantize_embeddings", make_quantize_embeddings_step, quantize_embeddings_keys,
       "[Quantizes embedding tables](quantize.md#embedding-tables).",
       "give it more `bits`, or `exclude` a table", make_table_packing_step},
      {"quantize_weights", make_any_weights_step, quantize_weights_keys,
       "[Quantizes weights alone](quantize.md#weights-alone).",
       "give it more `bits`, a smaller `block`, or `rounding: gptq` with calibration data",
       make_weight_packing_step},
      {"train", make_train_step, train_keys,
       "[Trains on labels](train.md); after `quantize`, [with its "
       "rounding](train.md#quantization-aware-training).",
       "check the labels, train for longer, or lower `learning_rate`"},
      {"distill", make_distill_step, distill_keys,
       "[Trains towards a teacher](train.md#distilling).",
       "train for longer, on more data, or lower `learning_rate`"},
      {"sparsify", make_sparsify_step, sparsify_keys,
       "[Zeroes weights](prune.md#zeroing-single-weights).",
       "lower `ratio`, `exclude` the worst layers, or add a `distill` step"},
      {"subnet", make_subnet_step, subnet_keys, "[Slices weights](prune.md#taking-a-sub-network).",
       "keep wider layers, or add a `train` or `distill` step"},
      {"search", make_search_step, search_keys,
       "[Searches channels and bits](prune.md#searching-for-widths-and-bits).",
       "loosen its limit, or add a `distill` step"}};
  return kKinds;
}

}  // namespace

std::vector<std::string> step_kinds() {
  std::vector<std::string> kinds;
  for (const StepKind& entry : registry()) kinds.push_back(entry.kind);
  return kinds;
}

const Key& steps_key() {
  static const Key kSteps = [] {
    const KeyTable shared{
        "Every step",
        {{"name", takes::text(), Fallback::varies("Its kind"), "For `--set` and the report."}}};
    KeyTable kinds{"Steps"};
    for (const StepKind& entry : registry()) {
      kinds.keys.push_back(
          {entry.kind, takes::mapping({shared}) | takes::mapping(entry.keys()), {}, entry.purpose});
    }
    return Key{"steps",
               takes::list_of(takes::one_key_of(kinds)),
               {},
               "[The steps](recipes.md#steps), which run in order."};
  }();
  return kSteps;
}

std::string remedy_for(const std::string& kind) {
  return std::ranges::find(registry(), kind, &StepKind::kind)->remedy;
}

std::unique_ptr<Step> make_step(const std::string& kind, const Settings& settings,
                                const Target& target) {
  for (const StepKind& entry : registry()) {
    if (entry.kind != kind) continue;
    const bool packs = target.takes_packed_weights() && entry.make_packing != nullptr;
    return (packs ? entry.make_packing : entry.make)(settings, target);
  }
  settings.fail("there is no such step; " + suggest(kind, step_kinds()));
}

}  // namespace wring
