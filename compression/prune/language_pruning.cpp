#include "compression/prune/language_pruning.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "compression/language/own_text.h"
#include "compression/prune/language_survey.h"
#include "compression/prune/prune_scores.h"
#include "core/base/context.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/data/dataset.h"
#include "prune/language_cut.h"

namespace wring {
namespace {

bool speaks_of_single_groups(const PruneSettings& settings) {
  const GroupSelection& selection = settings.selection;
  return !selection.overrides.empty() || !selection.exclude.empty() ||
         !selection.exclude_after.empty() || settings.masks_only ||
         settings.allocation.value_or(Allocation::kUniform) != Allocation::kUniform;
}

void require_possible_sizes(const language::Architecture& model, const PruneSettings& settings) {
  const LanguageSizes whole = sizes_of(model);
  const LanguageSizes& named = settings.sizes;
  for (const auto& [key, size, meaning] : size_keys()) {
    if (named.*size <= whole.*size) continue;
    throw InputError("{}: `{}` is {}, but the model has {}; {}", settings.where, key, named.*size,
                     whole.*size, whole.*size > 0 ? "give no more than that" : "remove that key");
  }
  if (named.experts > 0 && named.experts < model.experts.used) {
    throw InputError("{}: each token uses {} experts; keep at least that many", settings.where,
                     model.experts.used);
  }
  std::vector<std::string> shapes;
  for (const LanguageSizes& shape : head_shapes(model)) {
    if (agrees_on_heads(named, shape)) return;
    shapes.push_back(fmt::format("{}/{}", shape.heads, shape.key_heads));
  }
  if (const std::string reason = why_heads_stay(model); !reason.empty()) {
    throw InputError("{}: {}; remove `heads` and `key_heads`", settings.where, reason);
  }
  throw InputError(
      "{}: this {} model cannot have such heads; for `heads`/`key_heads`, choose from {}",
      settings.where, model.family, fmt::join(shapes, ", "));
}

// With nothing to go by, the late blocks go first, but for the last.
std::vector<BlockScores> equal_scores(const language::Architecture& model) {
  std::vector<BlockScores> blocks;
  for (const language::Block& block : model.blocks) {
    const int64_t experts = block.has_experts ? model.experts.count : 0;
    const std::vector channels(block.has_experts ? model.experts.width : model.inner_width, 1.0);
    blocks.push_back({static_cast<double>(model.blocks.size() - blocks.size()),
                      std::vector(model.heads, 1.0), std::vector(experts, 1.0),
                      UnitScores(std::max<int64_t>(experts, 1), channels)});
  }
  blocks.back().whole = blocks.front().whole - 0.5;
  return blocks;
}

class LanguagePruning {
 public:
  LanguagePruning(const language::LanguageModel& model, const PruneSettings& settings)
      : model_(model),
        whole_(model.architecture),
        settings_(settings),
        request_{.named = settings.sizes,
                 .max_ratio = settings.max_ratio,
                 .align = settings.selection.align} {
    require_possible_sizes(whole_, settings);
    if (settings.criterion == Criterion::kBnScale) {
      throw InputError("{}: `criterion: bn_scale` needs batch norms; use another", settings.where);
    }
    if (!settings.budget_key.empty()) {
      request_.cost = settings.budget_key == "keep_params" ? language::count_weights
                                                           : language::count_token_multiply_adds;
      request_.most_cost = settings.keep * static_cast<double>(request_.cost(whole_));
    } else if (request_.named.feed_forward == 0) {
      const LanguageSizes sizes = sizes_of(whole_);
      request_.named.feed_forward =
          count_for_ratio({.units = sizes.feed_forward}, settings.ratio,
                          request_.align.value_or(usual_alignment(sizes)));
    }
  }

  // Measurements may yet choose other sizes for the same budget.
  StepPlan plan(Model& result) const {
    LanguageSizes sizes;
    in_context(settings_.where,
               [&] { sizes = choose_sizes(whole_, equal_scores(whole_), request_); });
    if (sizes == sizes_of(whole_) && settings_.ratio > 0) {
      throw InputError("{}: this step would prune nothing; raise `ratio`, or lower `align`",
                       settings_.where);
    }
    const bool repairs = settings_.repair.value_or(true);
    const std::string cut = describe_sizes(sizes);
    const std::string goal =
        may_trade() ? fmt::format("to {}: {:g}", settings_.budget_key, settings_.keep) : cut;
    const Criterion criterion = choose_criterion(settings_, true);
    StepPlan plan{
        .summary = fmt::format("{}, by {}, {} repair", goal, name_method(settings_.criterion),
                               repairs ? "with" : "without"),
        .calibration_passes = (criterion == Criterion::kTaylor ? 1 : 0) + (repairs ? 1 : 0)};
    if (!settings_.criterion) {
      const auto text = [&](bool has_data) {
        return plan_own_text(result, has_data, settings_.own_text);
      };
      if (!text(false).empty()) plan.summary_without_data = plan.summary + ", on " + text(false);
      plan.summary += ", on " + text(true);
    } else if (settings_.criterion != Criterion::kTaylor && !settings_.repair.value_or(false)) {
      plan.summary_without_data = fmt::format("{}, by {}, without repair", cut,
                                              name_method(choose_criterion(settings_, false)));
    }
    result = build_graph(placeholder_cut(model_, sizes));
    return plan;
  }

  StepOutcome run(const StepContext& context, Model& result) {
    const Model graph = build_graph(model_);
    const MixedText text =
        with_own_text(graph, context.calibration,
                      settings_.criterion ? OwnTextAmount{0} : settings_.own_text, context);
    const Dataset* data = text.data.get();
    const bool repairs = settings_.repair.value_or(data != nullptr);
    RepairOptions options = settings_.repair_options;
    options.seed = context.seed;

    request_.may_trade = data != nullptr && may_trade();
    const std::optional<Criterion> criterion = settings_.criterion;
    const std::vector<BlockScores> scores =
        criterion
            ? score_groups(graph, context)
            : survey_blocks(model_, graph, {may_cut_heads(), may_cut_feed(), repairs, options},
                            *data, context.worker);
    const LanguageSizes sizes = choose_sizes(whole_, scores, request_);
    const std::vector<KeptBlock> kept = keep_best_parts(whole_, scores, sizes);

    StepOutcome outcome = describe_result(sizes, kept, name_method(criterion));
    language::LanguageModel repaired = model_;
    if (repairs) {
      Model changed = graph;
      bypass_lost_parts(changed, whole_, kept);
      add_repairs(refit_readers(changed, graph, find_readers(graph, kept, *data), options, *data,
                                context.worker),
                  outcome);
      for (auto& [name, values] : repaired.weights) {
        if (changed.graph.constants.contains(name)) values = changed.graph.constants.at(name);
      }
    }
    result = build_graph(cut(repaired, sizes, kept));
    return outcome;
  }

 private:
  using enum language::Part;

  static std::string name_method(std::optional<Criterion> criterion) {
    return criterion ? criterion_names()[static_cast<size_t>(*criterion)] : "measured error";
  }

  bool may_trade() const {
    return request_.cost != nullptr && !settings_.criterion && !settings_.allocation;
  }

  bool may_cut_heads() const {
    const bool is_named = request_.named.heads > 0 || request_.named.key_heads > 0;
    return (is_named || request_.may_trade) && why_heads_stay(whole_).empty();
  }

  bool may_cut_feed() const {
    return request_.named.feed_forward != sizes_of(whole_).feed_forward ||
           request_.named.experts > 0 || request_.may_trade;
  }

  // By the step's criterion. An expert has no gate to score, and goes by its row of the router.
  std::vector<BlockScores> score_groups(const Model& graph, const StepContext& context) const {
    std::vector<BlockScores> blocks = equal_scores(whole_);
    ChannelGroups groups;
    std::vector<std::vector<double>*> places;
    for (int64_t at = 0; at < std::ssize(blocks); ++at) {
      BlockScores& block = blocks[at];
      if (may_cut_heads()) {
        groups.groups.push_back(head_group(whole_, at));
        places.push_back(&block.heads);
      }
      for (int64_t expert = 0; expert < std::ssize(block.channels); ++expert) {
        groups.groups.push_back(channel_group(whole_, at, expert));
        places.push_back(&block.channels[expert]);
      }
      if (block.experts.empty()) continue;
      block.experts = weight_scores(model_.weights, expert_group(whole_, at), Criterion::kL2);
    }
    UnitScores scores = score_for_pruning(graph, groups, settings_, context).scores;
    for (size_t at = 0; at < places.size(); ++at) *places[at] = std::move(scores[at]);
    return blocks;
  }

  // Each half's last layer, from the first that loses anything. Those that keep their inputs still
  // make up for what was lost before them.
  std::vector<std::vector<ResidualLayer>> find_readers(const Model& graph,
                                                       const std::vector<KeptBlock>& kept,
                                                       const Dataset& data) const {
    const GraphIndex index(graph.graph);
    const auto tokens = static_cast<double>(count_tokens(data));
    std::vector<std::vector<ResidualLayer>> runs;
    bool has_changed = false;
    const auto add_dense = [&](const std::string& layer, const Node& sum,
                               const std::vector<int64_t>& inputs, int64_t all) {
      has_changed = has_changed || std::ssize(inputs) < all;
      if (has_changed)
        runs.push_back({{layer, inputs, tokens, sum.input(1) == layer ? sum.name : ""}});
    };
    for (const KeptBlock& own : kept) {
      has_changed = has_changed || own.block != &own - kept.data();
      const BlockSums sums = find_block_sums(whole_, index, own.block);
      add_dense(module_name(whole_, kOutput, own.block), sums.attention,
                unit_indices(whole_, kOutput, own.heads), whole_.heads * whole_.head_width);
      if (!whole_.blocks[own.block].has_experts) {
        add_dense(module_name(whole_, kDown, own.block), sums.feed, own.channels.front(),
                  whole_.inner_width);
        continue;
      }
      // The two models route different tokens to an expert, so it can only substitute.
      runs.emplace_back();
      for (size_t at = 0; at < own.experts.size(); ++at) {
        runs.back().push_back(
            {module_name(whole_, kExpertDown, own.block, own.experts[at]), own.channels[at]});
      }
      has_changed = has_changed || std::ssize(own.experts) < whole_.experts.count ||
                    std::ssize(own.channels.front()) < whole_.experts.width;
    }
    return runs;
  }

  std::string describe_sizes(const LanguageSizes& sizes) const {
    const LanguageSizes whole = sizes_of(whole_);
    std::vector<std::string> parts;
    for (const auto& [key, size, meaning] : size_keys()) {
      if (sizes.*size == whole.*size) continue;
      parts.push_back(fmt::format("{} {} of {}", key, sizes.*size, whole.*size));
    }
    const language::Architecture own = resized(whole_, sizes);
    return fmt::format(
        "{}, leaving {:.1f}% of the multiply-adds and {:.1f}% of the parameters",
        parts.empty() ? "nothing cut" : fmt::format("{}", fmt::join(parts, ", ")),
        100 * share(count_token_multiply_adds(own), count_token_multiply_adds(whole_)),
        100 * share(count_weights(own), count_weights(whole_)));
  }

  // By their names in the uncut model. `own` is null for a block that goes.
  void describe_block(int64_t block, const KeptBlock* own,
                      std::vector<LayerOutcome>& layers) const {
    const auto add = [&](language::Part part, const std::vector<int64_t>* kept, int64_t all,
                         const char* units, int64_t expert = 0) {
      layers.push_back({module_name(whole_, part, block, expert), "Gemm",
                        kept == nullptr || std::ssize(*kept) < all,
                        kept == nullptr
                            ? "removed with its layer"
                            : fmt::format("keeps {} of {} {}", kept->size(), all, units)});
    };
    add(kOutput, own != nullptr ? &own->heads : nullptr, whole_.heads, "heads");
    if (!whole_.blocks[block].has_experts) {
      add(kDown, own != nullptr ? own->channels.data() : nullptr, whole_.inner_width, "channels");
      return;
    }
    add(kRouter, own != nullptr ? &own->experts : nullptr, whole_.experts.count, "experts");
    for (size_t at = 0; own != nullptr && at < own->experts.size(); ++at) {
      add(kExpertDown, &own->channels[at], whole_.experts.width, "channels", own->experts[at]);
    }
  }

  StepOutcome describe_result(const LanguageSizes& sizes, const std::vector<KeptBlock>& kept,
                              const std::string& method) const {
    StepOutcome outcome{.summary = fmt::format("{}, by {}", describe_sizes(sizes), method)};
    const LanguageSizes whole = sizes_of(whole_);
    OutcomeTable counts{"sizes", {"size", "original", "kept"}};
    for (const auto& [key, size, meaning] : size_keys()) {
      if (whole.*size > 0) counts.rows.push_back({key, whole.*size, sizes.*size});
    }
    OutcomeTable parts{"kept", {"layer", "heads", "key_heads", "experts"}};
    for (int64_t block = 0; block < whole.layers; ++block) {
      const auto own = std::ranges::find(kept, block, &KeptBlock::block);
      describe_block(block, own == kept.end() ? nullptr : &*own, outcome.layers);
      if (own == kept.end()) continue;
      parts.rows.push_back({block, own->heads, own->key_heads, {}});
      if (whole_.blocks[block].has_experts) parts.rows.back().back() = own->experts;
    }
    outcome.tables = {std::move(counts), std::move(parts)};
    if (request_.cost == nullptr) return outcome;

    const double reached = share(request_.cost(resized(whole_, sizes)), request_.cost(whole_));
    if (reached > settings_.keep * (1 + kBudgetTolerance)) {
      outcome.missed = fmt::format(
          "the nearest to `{}: {:g}` that the model's shape allows is {:.3f}; see `max_ratio`, "
          "`align` and `sizes`",
          settings_.budget_key, settings_.keep, reached);
    }
    return outcome;
  }

  const language::LanguageModel& model_;
  const language::Architecture& whole_;
  const PruneSettings& settings_;
  SizeRequest request_;
};

}  // namespace

std::optional<language::LanguageModel> language_model_to_prune(const Model& model,
                                                               const PruneSettings& settings) {
  const auto by_groups = [&](const char* cause) {
    const bool has_sizes = settings.sizes != LanguageSizes();
    if (!has_sizes && settings.own_text.tokens.value_or(0) == 0) return std::nullopt;
    throw InputError("{}: `{}` {}", settings.where, has_sizes ? "sizes" : "own_text", cause);
  };
  if (!language::architecture_of(model)) {
    return by_groups("is for a language model's Hugging Face folder or GGUF file; give a budget");
  }
  if (speaks_of_single_groups(settings)) {
    return by_groups(
        "gives all layers the same shape; remove `overrides`, `exclude`, `exclude_after`, "
        "`allocation` and `mode`");
  }
  std::optional<language::LanguageModel> read;
  try {
    if (model.masks.empty()) read = language::read_graph(model);
  } catch (const InputError& changed) {
    log_debug(changed.what());
  }
  if (!read) return by_groups("needs the model's layers as they were; put this step first");
  if (read->packed.empty()) return read;
  throw InputError(
      "{}: the model is already quantized; prune the float model, with `quantize_weights` after "
      "this step",
      settings.where);
}

StepPlan plan_language_pruning(const language::LanguageModel& whole, const PruneSettings& settings,
                               Model& model) {
  return LanguagePruning(whole, settings).plan(model);
}

StepOutcome prune_language_model(const language::LanguageModel& whole,
                                 const PruneSettings& settings, const StepContext& context,
                                 Model& model) {
  return LanguagePruning(whole, settings).run(context, model);
}

}  // namespace wring
