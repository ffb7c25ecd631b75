#include "compression/language/packing_step.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "compression/language/own_text.h"
#include "compression/language/packing_settings.h"
#include "compression/language/packing_sweep.h"
#include "compression/quantize/quantization.h"
#include "core/base/error.h"

namespace wring {
namespace {

// As "211 of 212 layers: 180 iq4_nl, 30 q4_k, 1 q8_0".
std::string count_types(const PackingPlan& plan) {
  std::map<std::string, int64_t> counts;
  for (const LayerToPack& layer : plan.layers) ++counts[layer.settings.format->name];
  std::vector<std::pair<std::string, int64_t>> sorted(counts.begin(), counts.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& each) { return each.second; });
  std::vector<std::string> parts;
  parts.reserve(sorted.size());
  for (const auto& [name, count] : sorted) parts.push_back(fmt::format("{} {}", count, name));
  return fmt::format("{} of {} layers: {}", plan.layers.size(), plan.outcomes.size(),
                     fmt::join(parts, ", "));
}

// `text` is what it is solved on, or empty.
std::string summarize_packing(const PackingPlan& plan, const std::string& text) {
  return count_types(plan) + (text.empty() ? "; rounded to the nearest" : "; by GPTQ, on " + text);
}

class PackingStep : public Step {
 public:
  PackingStep(PackingOptions options, OwnTextAmount own_text, std::string where)
      : options_(std::move(options)), own_text_(own_text), where_(std::move(where)) {}

  StepPlan plan(Model& model, const Target& target) const override {
    PackingPlan plan = plan_packing(model, options_, target);
    if (plan.layers.empty() && options_.takes_only_tables) {
      throw InputError(
          "{}: no float table is left; `quantize_weights` packs the tables too, so put this step "
          "before that one, or remove it",
          where_);
    }
    if (plan.layers.empty()) refuse_idle_step(plan.outcomes, where_);
    const int rounds = count_packing_rounds(model, plan.layers);
    apply_packing(model, plan.layers, placeholder_bytes(plan.layers));
    const auto summary = [&](bool has_data) {
      return summarize_packing(plan, rounds > 0 ? plan_own_text(model, has_data, own_text_) : "");
    };
    const std::string without_data = rounds > 0 ? summary(false) : "";
    return {.summary = summary(true),
            .calibration_passes = rounds,
            .layers = std::move(plan.outcomes),
            .summary_without_data = without_data};
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    PackingPlan plan = plan_packing(model, options_, context.target);
    const MixedText text = count_packing_rounds(model, plan.layers) > 0
                               ? with_own_text(model, context.calibration, own_text_, context)
                               : MixedText();
    pack_layers(model, plan, text.data.get(), options_.solver, context);
    return {.summary = summarize_packing(plan, text.description),
            .layers = std::move(plan.outcomes)};
  }

 private:
  PackingOptions options_;
  OwnTextAmount own_text_;
  std::string where_;
};

}  // namespace

std::unique_ptr<Step> make_weight_packing_step(const Settings& settings, const Target& target) {
  return std::make_unique<PackingStep>(read_weight_packing(settings, target),
                                       OwnTextAmount::read(settings["own_text"]), settings.where());
}

std::unique_ptr<Step> make_table_packing_step(const Settings& settings, const Target& target) {
  return std::make_unique<PackingStep>(read_table_packing(settings, target), OwnTextAmount(),
                                       settings.where());
}

}  // namespace wring
