#include "compression/language/packing_step.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "compression/language/own_text.h"
#include "compression/language/packing_settings.h"
#include "compression/language/packing_sweep.h"
#include "compression/language/sizes/sized_packing.h"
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
  PackingStep(PackingOptions options, OwnTextAmount own_text, std::string where,
              std::optional<SizeBudget> budget = {})
      : options_(std::move(options)),
        own_text_(own_text),
        where_(std::move(where)),
        budget_(std::move(budget)) {}

  StepPlan plan(Model& model, const Target& target) const override {
    PackingPlan plan = plan_packing(model, options_, target);
    if (plan.layers.empty() && options_.takes_only_tables) {
      throw InputError(
          "{}: no float table is left; `quantize_weights` packs the tables too, so put this step "
          "before that one, or remove it",
          where_);
    }
    if (plan.layers.empty()) refuse_idle_step(plan.outcomes, where_);
    if (budget_) {
      const auto text = [&](bool has_data) { return plan_own_text(model, has_data, own_text_); };
      return plan_sized_packing(model, std::move(plan), *budget_, target, text(true), text(false));
    }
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

  void rehearse(const Model& model, const StepContext& context) const override {
    if (budget_) SizedPacking(model, options_, *budget_, context).require_room();
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    const auto is_solved = [&](const PackingPlan& plan) {
      return count_packing_rounds(model, plan.layers) > 0;
    };
    PackingPlan plan = plan_packing(model, options_, context.target);
    const MixedText text = budget_ || is_solved(plan)
                               ? with_own_text(model, context.calibration, own_text_, context)
                               : MixedText();
    const auto pack = [&](Model& packed, PackingPlan settled) -> StepOutcome {
      const std::string summary =
          summarize_packing(settled, is_solved(settled) ? text.description : "");
      pack_layers(packed, settled, text.data.get(), options_.solver, context);
      return {.summary = summary, .layers = std::move(settled.outcomes)};
    };
    if (!budget_) return pack(model, std::move(plan));
    auto result = SizedPacking(model, options_, *budget_, context).run(*text.data, pack);
    model = std::move(result.model);
    return std::move(result.outcome);
  }

 private:
  PackingOptions options_;
  OwnTextAmount own_text_;
  std::string where_;
  std::optional<SizeBudget> budget_;
};

}  // namespace

std::unique_ptr<Step> make_weight_packing_step(const Settings& settings, const Target& target) {
  const std::optional<SizeBudget> budget = read_size_budget(settings);
  return std::make_unique<PackingStep>(read_weight_packing(settings, target, budget.has_value()),
                                       OwnTextAmount::read(settings["own_text"]), settings.where(),
                                       budget);
}

std::unique_ptr<Step> make_table_packing_step(const Settings& settings, const Target& target) {
  return std::make_unique<PackingStep>(read_table_packing(settings, target), OwnTextAmount(),
                                       settings.where());
}

}  // namespace wring
