#include "compression/prune/prune_step.h"

#include <algorithm>
#include <cmath>

#include "compression/prune/language_pruning.h"
#include "compression/prune/prune_scores.h"
#include "core/base/context.h"
#include "core/base/log.h"
#include "core/data/dataset.h"
#include "core/graph/mask.h"
#include "core/runtime/cost.h"
#include "core/tensor/math.h"
#include "quant/lower/qdq.h"

namespace wring {
namespace {

constexpr const char* kSensitivityFile = "sensitivity.json";

constexpr int64_t kAssumedSize = 64;  // of a dynamic axis, where no data gives it one

// The settings that depend on whether there is data.
struct Method {
  Criterion criterion;
  Allocation allocation;
  bool repairs;
};

Method choose_method(const PruneSettings& settings, bool has_data, Criterion criterion) {
  const Allocation allocation = settings.allocation.value_or(
      criterion == Criterion::kTaylor ? Allocation::kGlobal : Allocation::kUniform);
  return {criterion, allocation, settings.repair.value_or(has_data)};
}

UnitCounts counts_of(const KeptUnits& kept) {
  UnitCounts counts(kept.size());
  std::ranges::transform(kept, counts.begin(), [](const auto& units) { return std::ssize(units); });
  return counts;
}

// Each group's name, and the operator that makes its channels.
std::vector<LayerOutcome> name_groups(const Model& model, const ChannelGroups& groups) {
  std::unordered_map<std::string, std::string> ops;
  for (const Node& node : model.graph.nodes) ops[node.name] = node.op;
  std::vector<LayerOutcome> layers;
  for (const Group& group : groups.groups) {
    const auto& filter = *std::ranges::find(group.members, MemberRole::kFilter, &Member::role);
    layers.push_back({group.name, ops.at(filter.node)});
  }
  return layers;
}

// `reason` is asked of the groups that stay whole.
StepOutcome describe_cut(const Model& model, const ChannelGroups& groups, const UnitCounts& counts,
                         const std::function<std::string(size_t group)>& reason) {
  StepOutcome outcome{.layers = name_groups(model, groups)};
  OutcomeTable table{"groups", {"name", "kind", "units", "kept"}};
  for (size_t at = 0; at < counts.size(); ++at) {
    const Group& group = groups.groups[at];
    const bool pruned = counts[at] < group.units;
    const bool is_heads = group.kind == GroupKind::kHeads;
    const int64_t width = is_heads ? 1 : group.width;
    outcome.layers[at].compressed = pruned;
    outcome.layers[at].detail =
        pruned ? fmt::format("keeps {} of {} {}", counts[at] * width, group.units * width,
                             is_heads ? "heads" : "channels")
               : reason(at);
    table.rows.push_back({group.name, name_of(group.kind), group.units, counts[at]});
  }
  outcome.summary =
      fmt::format("{} of {} groups",
                  std::ranges::count_if(outcome.layers, &LayerOutcome::compressed), counts.size());
  outcome.tables.push_back(std::move(table));
  return outcome;
}

// One model, and what the recipe allows in it.
class Pruning {
 public:
  // Throws InputError for all that can be known without data.
  Pruning(Model& model, const PruneSettings& settings, const Dataset* data)
      : model_(model),
        settings_(settings),
        groups_(find_groups(model)),
        choices_(select_groups(model, groups_, settings,
                               has_budget() ? std::nullopt : std::optional(settings.ratio))),
        cost_(model, groups_, multiply_adds_on(model, data)),
        uncut_(counts_of(all_units(groups_))) {
    refuse_idle_step();
    for (const GroupChoice& choice : choices_) leeway_.push_back(choice.leeway);
    if (settings.allocation == Allocation::kSensitivity) {
      analysis_.emplace(model, groups_, leeway_, settings.sensitivity);
    }
  }

  // The scores are not known yet, so the groups lose equal shares, and their last units.
  StepPlan plan() {
    UnitScores scores;
    for (const Group& group : groups_.groups) scores.emplace_back(group.units);
    const UnitCounts counts = choose_counts({});
    const KeptUnits kept = keep_best(groups_, scores, counts);

    const Method method = choose_method(settings_, true, choose_criterion(settings_, true));
    const int repairs =
        method.repairs ? count_repair_passes(model_, groups_, kept, settings_.repair_options) : 0;
    StepPlan plan{.summary = describe_plan(method, counts),
                  .calibration_passes = repairs + (method.criterion == Criterion::kTaylor ? 1 : 0),
                  .scores = analysis_ && analysis_->trial_count() > 0};
    if (analysis_) plan.files = {kSensitivityFile};
    if (settings_.criterion != Criterion::kTaylor && !settings_.repair.value_or(false)) {
      plan.summary_without_data = describe_plan(
          choose_method(settings_, false, choose_criterion(settings_, false)), counts);
    }
    plan.layers = name_groups(model_, groups_);
    for (size_t group = 0; group < choices_.size(); ++group) {
      plan.layers[group].detail = choices_[group].whole_because;
      plan.layers[group].compressed = choices_[group].whole_because.empty();
    }
    apply(kept);
    return plan;
  }

  StepOutcome run(const StepContext& context) {
    if (context.calibration == nullptr && settings_.budget_key == "keep_macs" &&
        !has_fixed_sample_shape(model_)) {
      log_warning(fmt::format(
          "{}: the input's size is not fixed, so multiply-adds are counted with its dynamic axes "
          "at {}; add `calibration` under `data` to count them at a real size",
          settings_.where, kAssumedSize));
    }
    if (analysis_) analysis_->check_weights();
    const auto [criterion, scores] = score_for_pruning(model_, groups_, settings_, context);
    const Method method = choose_method(settings_, context.calibration != nullptr, criterion);
    std::optional<Sensitivity> sensitivity;
    std::vector<LossCurve> losses;
    if (analysis_) {
      sensitivity = analysis_->run(scores, method.criterion, context);
      losses = loss_curves(*sensitivity, groups_);
    } else if (method.allocation == Allocation::kGlobal) {
      std::ranges::transform(
          method.repairs ? discounted_by_repair(scores, model_, groups_, *context.calibration)
                         : scores,
          std::back_inserter(losses), loss_from_scores);
    }
    const UnitCounts counts = choose_counts(std::move(losses));
    const KeptUnits kept = keep_best(groups_, scores, counts);

    StepOutcome outcome = describe_result(method, counts);
    if (sensitivity) {
      outcome.tables.push_back(to_table(*sensitivity, groups_));
      outcome.files[kSensitivityFile] = to_json(*sensitivity);
    }
    if (method.repairs) {
      RepairOptions options = settings_.repair_options;
      options.seed = context.seed;
      add_repairs(repair(model_, groups_, kept, options, *context.calibration, context.worker),
                  outcome);
    }
    apply(kept);
    return outcome;
  }

 private:
  bool has_budget() const { return !settings_.budget_key.empty(); }

  // A ratio of 0 is let through, as the baseline of a sweep.
  void refuse_idle_step() const {
    if (groups_.groups.empty()) {
      throw InputError("{}: the model has no convolution or dense layer to prune", settings_.where);
    }
    const bool asks_nothing =
        !has_budget() && settings_.ratio == 0 && settings_.selection.overrides.empty();
    if (asks_nothing || std::ranges::count(choices_, "", &GroupChoice::whole_because) > 0) return;
    const auto prunable = std::ranges::find_if(groups_.groups, &Group::is_prunable);
    const size_t shown = prunable == groups_.groups.end() ? 0 : prunable - groups_.groups.begin();
    throw InputError("{}: this step would prune nothing. For '{}', the reason is: {}",
                     settings_.where, groups_.groups[shown].name, choices_[shown].whole_because);
  }

  int64_t budgeted_cost(const UnitCounts& counts, std::optional<size_t> group = {}) const {
    return settings_.budget_key == "keep_params" ? cost_.parameters(counts, group)
                                                 : cost_.multiply_adds(counts, group);
  }

  UnitCounts choose_counts(std::vector<LossCurve> losses) const {
    return share_budget(
        groups_,
        {[this](const UnitCounts& counts) { return budgeted_cost(counts); },
         settings_.keep * static_cast<double>(budgeted_cost(uncut_)), leeway_, std::move(losses),
         [this](const UnitCounts& counts, size_t group) { return budgeted_cost(counts, group); }});
  }

  // Relative to the budget, and 0 within its tolerance.
  double excess(const UnitCounts& counts) const {
    const double excess = share(budgeted_cost(counts), budgeted_cost(uncut_)) / settings_.keep - 1;
    return has_budget() && std::abs(excess) > kBudgetTolerance ? excess : 0;
  }

  std::string describe_method(const Method& method) const {
    return fmt::format("{} by {}{}", settings_.masks_only ? "masked" : "cut",
                       criterion_names()[static_cast<size_t>(method.criterion)],
                       has_budget()
                           ? fmt::format(" with {} allocation",
                                         allocation_names()[static_cast<size_t>(method.allocation)])
                           : "");
  }

  std::string describe_shares(const UnitCounts& counts) const {
    return fmt::format("{:.1f}% of the multiply-adds and {:.1f}% of the parameters",
                       100 * share(cost_.multiply_adds(counts), cost_.multiply_adds(uncut_)),
                       100 * share(cost_.parameters(counts), cost_.parameters(uncut_)));
  }

  std::string describe_miss(const UnitCounts& counts) const {
    return fmt::format("the nearest to `{}: {:g}` that the groups allow is {:.3f}",
                       settings_.budget_key, settings_.keep,
                       share(budgeted_cost(counts), budgeted_cost(uncut_)));
  }

  std::string describe_plan(const Method& method, const UnitCounts& counts) const {
    std::string text =
        fmt::format("{} of {} groups {}, to {}, {} repair",
                    std::ranges::count(choices_, "", &GroupChoice::whole_because), choices_.size(),
                    describe_method(method),
                    has_budget() ? fmt::format("{}: {:g}", settings_.budget_key, settings_.keep)
                                 : describe_shares(counts),
                    method.repairs ? "with" : "without");
    if (analysis_)
      text += fmt::format("; sensitivity trials, each a pass on one rank: {}",
                          analysis_->trial_count());
    return excess(counts) == 0 ? text : text + "; " + describe_miss(counts);
  }

  StepOutcome describe_result(const Method& method, const UnitCounts& counts) const {
    StepOutcome outcome = describe_cut(model_, groups_, counts, [&](size_t group) {
      const std::string& reason = choices_[group].whole_because;
      if (!reason.empty()) return reason;
      return std::string(excess(counts) > 0 ? "`align` and `max_ratio` allow no cut that helps"
                                            : "the budget was met without it");
    });
    outcome.summary +=
        fmt::format(" {}, leaving {}", describe_method(method), describe_shares(counts));
    if (excess(counts) != 0) outcome.summary += "; " + describe_miss(counts);
    if (excess(counts) > 0) {
      outcome.missed = describe_miss(counts) +
                       "; see `max_ratio`, `align`, and the groups that the report lists as whole";
    }
    return outcome;
  }

  void apply(const KeptUnits& kept) {
    if (settings_.masks_only) {
      NamedTensors masks = unit_masks(model_, groups_, kept);
      for (auto& [name, mask] : masks) mask = cast(mask, DType::kBool);
      add_masks(model_, masks);
    } else {
      model_ = cut(model_, groups_, kept);
    }
  }

  Model& model_;
  const PruneSettings& settings_;
  ChannelGroups groups_;
  std::vector<GroupChoice> choices_;
  CutCost cost_;
  UnitCounts uncut_;
  std::vector<Leeway> leeway_;
  std::optional<GroupTrials> analysis_;
};

class PruneStep : public Step {
 public:
  explicit PruneStep(PruneSettings settings) : settings_(std::move(settings)) {}

  StepPlan plan(Model& model, const Target& /*target*/) const override {
    if (const std::string op = find_quantized_operator(model); !op.empty()) {
      throw InputError(
          "{}: the model's file is already quantized (it has {} nodes); prune the float model, "
          "with a `quantize` step after this one",
          settings_.where, op);
    }
    if (const auto whole = language_model_to_prune(model, settings_)) {
      return plan_language_pruning(*whole, settings_, model);
    }
    return Pruning(model, settings_, nullptr).plan();
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    if (const auto whole = language_model_to_prune(model, settings_)) {
      return prune_language_model(*whole, settings_, context, model);
    }
    return Pruning(model, settings_, context.calibration).run(context);
  }

 private:
  PruneSettings settings_;
};

// Ends what `mode: mask` began.
class UnmaskStep : public Step {
 public:
  UnmaskStep(bool restores, std::string where) : restores_(restores), where_(std::move(where)) {}

  StepPlan plan(Model& model, const Target& /*target*/) const override {
    const NamedTensors masks = find_masks(model);
    if (masks.empty()) {
      throw InputError(
          "{}: nothing is masked; put a `prune` step with `mode: mask` before this one. A model's "
          "file keeps no masks",
          where_);
    }
    StepOutcome outcome = unmask(model);
    if (!restores_ && std::ranges::none_of(outcome.layers, &LayerOutcome::compressed)) {
      throw InputError(
          "{}: no whole channel is masked, so there is nothing to cut; put a `prune` step with "
          "`mode: mask` before this one. The zeros of `sparsify` cannot be cut",
          where_);
    }
    return {.summary = restores_ ? "restores the masked weights" : "cuts the masked channels",
            .layers = std::move(outcome.layers)};
  }

  StepOutcome run(Model& model, const StepContext& /*context*/) const override {
    return unmask(model);
  }

 private:
  StepOutcome unmask(Model& model) const {
    if (restores_) {
      const size_t count = find_masks(model).size();
      in_context(where_, [&] { restore_masked(model); });
      return {.summary = fmt::format("{} masked tensors restored", count)};
    }
    const ChannelGroups groups = find_groups(model);
    const NamedTensors masks = find_masks(model);
    KeptUnits kept = all_units(groups);
    for (size_t at = 0; at < kept.size(); ++at) {
      const std::vector<bool> masked = masked_units(masks, groups.groups[at]);
      if (!groups.groups[at].is_prunable() || std::ranges::count(masked, false) == 0) continue;
      std::erase_if(kept[at], [&](int64_t unit) { return masked[unit]; });
    }
    StepOutcome outcome = describe_cut(model, groups, counts_of(kept), [&](size_t at) {
      const Group& group = groups.groups[at];
      return group.is_prunable() ? "none of its channels is masked" : group.whole_because;
    });
    outcome.summary += " lose their masked channels";
    model = cut(model, groups, kept);
    return outcome;
  }

  bool restores_;
  std::string where_;
};

}  // namespace

std::map<std::string, int64_t> multiply_adds_on(const Model& model, const Dataset* data) {
  if (data == nullptr || has_fixed_sample_shape(model))
    return count_multiply_adds(model, kAssumedSize);
  return count_multiply_adds(model, data->read(0).inputs);
}

std::unique_ptr<Step> make_prune_step(const Settings& settings, const Target& /*target*/) {
  const Settings masks = settings["masks"];
  if (!masks.present()) return std::make_unique<PruneStep>(read_prune_settings(settings));
  const bool restores = masks.choice() == "restore";
  for (const std::string& key : settings.keys()) {
    if (key == "masks" || key == "name" || !settings[key].present()) continue;
    settings[key].fail(
        "a step with `masks` only ends an earlier `mode: mask`, and takes no other key");
  }
  return std::make_unique<UnmaskStep>(restores, settings.where());
}

}  // namespace wring
