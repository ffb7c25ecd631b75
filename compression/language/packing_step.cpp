#include "compression/language/packing_step.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "compression/language/exported_graph.h"
#include "compression/language/forecast/work.h"
#include "compression/language/own_text.h"
#include "compression/language/packing_settings.h"
#include "compression/language/packing_sweep.h"
#include "compression/language/sizes/sized_packing.h"
#include "compression/language/solving/rounds.h"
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
std::string summarize_packing(const PackingPlan& plan, const std::string& text,
                              const Serving& serving) {
  const std::string rounded = serving.description();
  return count_types(plan) + (rounded.empty() ? "" : "; " + rounded) +
         (text.empty() ? "; rounded to the nearest" : "; by GPTQ, on " + text);
}

bool solves_any(const PackingPlan& plan) { return std::ranges::any_of(plan.layers, is_solved); }

class PackingStep : public Step {
 public:
  explicit PackingStep(PackingRequest request) : request_(std::move(request)) {}

  StepPlan plan(Model& model, const Target& target) const override {
    prepare(model, target);
    PackingPlan plan = plan_packing(model, request_.options, target);
    if (plan.layers.empty() && request_.options.takes_only_tables) {
      throw InputError(
          "{}: no float table is left; `quantize_weights` packs the tables too, so put this step "
          "before that one, or remove it",
          request_.where);
    }
    if (plan.layers.empty()) refuse_idle_step(plan.outcomes, request_.where);
    const Serving serving(model, plan.layers, request_.serving);
    serving.sketch(model);
    serving.add_details(plan);
    const std::string with_data = plan_own_text(model, true, request_.own_text);
    const std::string without_data = plan_own_text(model, false, request_.own_text);
    if (request_.budget) {
      StepPlan sized = plan_sized_packing(model, std::move(plan), *request_.budget, target,
                                          with_data, without_data);
      sized.packs = true;
      return sized;
    }

    const int passes = count_packing_rounds(model, plan.layers) + serving.count_passes();
    const auto forecast = [model, layers = plan.layers, serving,
                           own_text = request_.own_text](const StepContext& context) {
      Forecast total = forecast_packing(model, layers, serving.count_passes(), own_text, context);
      total.temporary += serving.count_temporary_bytes(model);
      return total;
    };
    apply_packing(model, plan.layers, placeholder_bytes(plan.layers));
    const auto summary = [&](const std::string& text) {
      return summarize_packing(plan, solves_any(plan) ? text : "", serving);
    };
    StepPlan result{.summary = summary(with_data), .calibration_passes = passes, .packs = true};
    if (passes > 0 && !(serving.needs_text() && without_data.empty())) {
      result.summary_without_data = summary(without_data);
    }
    if (language::architecture_of(model)) result.forecast = forecast;
    result.layers = std::move(plan.outcomes);
    return result;
  }

  void rehearse(const Model& given, const StepContext& context) const override {
    if (!request_.budget) return;
    Model model = given;
    prepare(model, context.target);
    Serving(model, {}, request_.serving).sketch(model);
    SizedPacking(model, request_.options, *request_.budget, context).require_room();
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    const PackingOptions& options = request_.options;
    prepare(model, context.target);
    PackingPlan plan = plan_packing(model, options, context.target);
    const Serving serving(model, plan.layers, request_.serving);
    const MixedText text =
        request_.budget || solves_any(plan) || serving.count_passes() > 0
            ? with_own_text(model, context.calibration, request_.own_text, context)
            : MixedText();
    if (serving.changes_graph()) {
      serving.apply(model, text.data.get(), context);
      plan = plan_packing(model, options, context.target);
    }

    const auto pack = [&](Model& packed, PackingPlan settled) -> StepOutcome {
      const std::string summary =
          summarize_packing(settled, solves_any(settled) ? text.description : "", serving);
      serving.add_details(settled);
      pack_layers(packed, settled, text.data.get(), options.solver, context);
      return {.summary = summary, .layers = std::move(settled.outcomes)};
    };
    if (!request_.budget) return pack(model, std::move(plan));
    auto result = SizedPacking(model, options, *request_.budget, context).run(*text.data, pack);
    model = std::move(result.model);
    return std::move(result.outcome);
  }

 private:
  void prepare(Model& model, const Target& target) const {
    if (!target.takes_packed_weights()) prepare_exported_graph(model, request_.where);
  }

  PackingRequest request_;
};

}  // namespace

std::unique_ptr<Step> make_weight_packing_step(const Settings& settings, const Target& target) {
  return std::make_unique<PackingStep>(read_weight_packing(settings, target));
}

std::unique_ptr<Step> make_table_packing_step(const Settings& settings, const Target& target) {
  return std::make_unique<PackingStep>(read_table_packing(settings, target));
}

std::unique_ptr<Step> make_activation_packing_step(const Settings& settings, const Target& target) {
  return std::make_unique<PackingStep>(read_activation_packing(settings, target));
}

}  // namespace wring
