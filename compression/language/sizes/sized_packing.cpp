#include "compression/language/sizes/sized_packing.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "compression/language/packing_sweep.h"
#include "compression/language/sizes/type_sensitivity.h"
#include "compression/pipeline.h"
#include "compression/quantize/quantize_keys.h"
#include "compression/quantize/quantize_settings.h"
#include "compression/scoring.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/files/file_format.h"

namespace wring {
namespace {

// Each trial of `max_drop` packs the whole model. It ends at one that uses this share of the
// budget, which leaves the file about 2% larger than the smallest; or at the best of a few.
constexpr double kEnoughOfDrop = 0.85;
constexpr double kAimedShareOfDrop = 0.94;
constexpr size_t kUsualTrials = 4;
// One trial says no more of the estimate that would do than that it lies within this factor.
constexpr double kWidestCorrection = 16;

// The trials that are nearest to `max_drop`, on either side of it.
class DropBracket {
 public:
  explicit DropBracket(double max_drop) : wanted_(kAimedShareOfDrop * max_drop) {}

  bool is_met() const { return kept_.has_value(); }
  bool encloses(double estimate) const {
    return (!kept_ || estimate > kept_->estimate) && (!broken_ || estimate < broken_->estimate);
  }
  void add(double estimate, double drop, bool holds) {
    constexpr double kTiny = 1e-30;
    (holds ? kept_ : broken_) = Point{estimate, std::clamp(drop, kTiny, 1 / kTiny)};
    ++trials_;
  }

  // The estimate to try next. A drop grows about as a power of it, and at first as it does.
  double aim() const {
    if (kept_ && broken_) {
      const double share = std::log(wanted_ / kept_->drop) / std::log(broken_->drop / kept_->drop);
      return std::pow(kept_->estimate, 1 - share) * std::pow(broken_->estimate, share);
    }
    if (!kept_ && !broken_) return wanted_;
    const auto [estimate, drop] = kept_ ? *kept_ : *broken_;
    // After so many misses, any file that keeps the budget will do.
    const double most = trials_ >= kUsualTrials ? 0.5 : kWidestCorrection;
    return estimate * std::clamp(wanted_ / drop, 1 / kWidestCorrection, most);
  }

 private:
  struct Point {
    double estimate;
    double drop;
  };

  double wanted_;
  std::optional<Point> kept_;
  std::optional<Point> broken_;
  size_t trials_ = 0;
};

std::string overrides_as_text(const std::vector<OverrideOf<PackingSettings>>& overrides) {
  std::vector<std::string> entries;
  for (const auto& [patterns, settings] : overrides) {
    std::vector<std::string> texts;
    texts.reserve(patterns.size());
    for (const Mention& pattern : patterns) texts.push_back(pattern.text);
    entries.push_back(fmt::format("{{match: {}, {}rounding: {}}}", texts,
                                  settings.format ? "type: " + settings.format->name + ", " : "",
                                  rounding_names()[static_cast<size_t>(settings.rounding)]));
  }
  return fmt::format("[{}]", fmt::join(entries, ", "));
}

}  // namespace

StepPlan plan_sized_packing(Model& model, PackingPlan plan, const SizeBudget& budget,
                            const Target& target, const std::string& text,
                            const std::string& text_without_data) {
  const bool is_drop = budget.kind == SizeBudget::Kind::kDrop;
  const std::string aim =
      is_drop ? fmt::format("the smallest types that keep to max_drop {}", budget.amount)
              : fmt::format("the types that lose least within {}",
                            count_of(budget.bytes_for(model), "byte"));
  const int passes = kPassesOfPricing + count_packing_rounds(model, plan.layers);
  const std::vector<TypeGroup> groups = group_layers(plan.layers, target);
  assign_types(plan.layers, groups, TypeChoice(groups.size()));
  apply_packing(model, plan.layers, placeholder_bytes(plan.layers));
  const std::string summary = fmt::format("{} of {} layers, in {}; measured on ",
                                          plan.layers.size(), plan.outcomes.size(), aim);
  return {.summary = summary + text,
          .calibration_passes = passes,
          .layers = std::move(plan.outcomes),
          .scores = is_drop,
          .has_budget = is_drop,
          .summary_without_data = text_without_data.empty() ? "" : summary + text_without_data,
          .settles = true,
          .rehearses = !is_drop};
}

SizedPacking::SizedPacking(const Model& model, const PackingOptions& options,
                           const SizeBudget& budget, const StepContext& context)
    : model_(model),
      options_(options),
      budget_(budget),
      context_(context),
      layers_(plan_packing(model, options, context.target).layers),
      groups_(group_layers(layers_, context.target)) {}

int64_t SizedPacking::file_bytes(const TypeChoice& choice) const {
  std::vector<LayerToPack> layers = layers_;
  assign_types(layers, groups_, choice);
  Model sketch = model_;
  apply_packing(sketch, layers, placeholder_bytes(layers));
  const Target& target = context_.target;
  const FileFormat& format = target.file_format != nullptr ? *target.file_format : onnx_format();
  return format.count_bytes(deployable(std::move(sketch), target),
                            {.source = *context_.source, .file_name = context_.result_name});
}

void SizedPacking::require_room() const {
  if (budget_.kind == SizeBudget::Kind::kDrop) return;
  const int64_t least = file_bytes(TypeChoice(groups_.size()));
  const int64_t allowed = budget_.bytes_for(model_);
  if (least <= allowed) return;
  const bool is_bound =
      !options_.exclude.empty() || !options_.exclude_after.empty() || !options_.overrides.empty();
  throw InputError(
      "{}: this allows {}, but in the smallest types that fit its layers the file has {} bytes; "
      "write `{}: {}` or more, or {}",
      budget_.where, count_of(allowed, "byte"), least, budget_.key,
      budget_.amount_for(least, model_),
      is_bound ? "leave more layers to the step, which keeps to `exclude` and `overrides`"
               : "`prune` the model first");
}

SizedPacking::Result SizedPacking::run(const Dataset& data, const Pack& pack) const {
  require_room();
  const TypePrices prices = price_types(model_, layers_, groups_, options_.solver, data, context_);
  if (budget_.kind == SizeBudget::Kind::kDrop) return search_for_drop(prices, pack);
  const TypeChoice choice = choose_for_size(prices);
  Result result = packed_as(choice, prices, pack);
  result.outcome.summary += fmt::format("; estimated KL {:.3g}", prices.total(choice).cost);
  return result;
}

// What a file has beside its matrices, such as padding, depends a little on their types.
TypeChoice SizedPacking::choose_for_size(const TypePrices& prices) const {
  const int64_t allowed = budget_.bytes_for(model_);
  TypeChoice smallest(groups_.size());
  const int64_t least = prices.total(smallest).bytes;
  for (int64_t room = allowed - (file_bytes(smallest) - least); room >= least;) {
    TypeChoice choice = prices.best_within(room);
    const int64_t excess = file_bytes(choice) - allowed;
    if (excess <= 0) return choice;
    room = prices.total(choice).bytes - excess;
  }
  return smallest;
}

SizedPacking::Result SizedPacking::search_for_drop(const TypePrices& prices,
                                                   const Pack& pack) const {
  const Scoring scoring(model_, context_);
  OutcomeTable trials{"trials", {"bytes", "estimated_kl", "drop", "within_budget"}};
  std::optional<Result> best;
  DropBracket bracket(budget_.amount);
  while (!bracket.is_met() || trials.rows.size() < kUsualTrials) {
    const TypeChoice choice = prices.smallest_within(bracket.aim());
    const double estimate = prices.total(choice).cost;
    if (!bracket.encloses(estimate)) break;
    Result tried = packed_as(choice, prices, pack);
    const Verdict verdict = scoring.judge(tried.model, context_.worker, Margins::kFind);
    // So that the budget holds on other samples too, the whole of the drop's interval must be in
    // it.
    const double margin = std::isfinite(verdict.margin.value_or(NAN)) ? *verdict.margin : 0;
    const double drop = verdict.drop + margin;
    const bool holds = drop <= budget_.amount;
    const int64_t bytes = file_bytes(choice);
    const std::string found =
        fmt::format("{} drops by {:.4g} ± {:.2g} on {}", scoring.metric().name, verdict.drop,
                    margin, count_of(context_.scoring->sample_count(), "sample"));
    log_info(fmt::format("at {} bytes, {}", bytes, found));
    trials.rows.push_back({bytes, estimate, verdict.drop, holds});
    tried.outcome.summary += "; " + found;
    if (holds || !bracket.is_met()) best = std::move(tried);
    bracket.add(estimate, drop, holds);
    if (holds && drop >= kEnoughOfDrop * budget_.amount) break;
  }
  best->outcome.tables.push_back(std::move(trials));
  if (!bracket.is_met()) {
    best->outcome.missed = fmt::format(
        "max_drop {} cannot be met, even in the largest types; allow a greater drop, or `exclude` "
        "the costliest layers",
        budget_.amount);
  }
  return *std::move(best);
}

SizedPacking::Result SizedPacking::packed_as(const TypeChoice& choice, const TypePrices& prices,
                                             const Pack& pack) const {
  const PackingOptions plain = with_types(options_, layers_, groups_, choice);
  Result result{model_};
  result.outcome = pack(result.model, plan_packing(result.model, plain, context_.target));
  result.outcome.settled = {{budget_.key, "null"},
                            {"overrides", overrides_as_text(plain.overrides)}};
  // The plain step would refuse a key that serves nothing.
  if (!methods_in(plain).contains(RoundingMethod::kGptq) &&
      std::ranges::none_of(model_.graph.nodes, rounds_activations)) {
    result.outcome.settled["own_text"] = "null";
  }
  OutcomeTable types{"types", {"tensor", "type", "bytes", "estimated_kl"}};
  for (size_t at = 0; at < groups_.size(); ++at) {
    const auto [bytes, cost] = prices.of(at, choice[at]);
    types.rows.push_back(
        {join(groups_[at].patterns), groups_[at].types[choice[at]]->name, bytes, cost});
  }
  result.outcome.tables.push_back(std::move(types));
  return result;
}

}  // namespace wring
