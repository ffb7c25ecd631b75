#include "compression/search/search_step.h"

#include <algorithm>

#include "compression/pipeline.h"
#include "compression/prune/prune_scores.h"
#include "compression/quantize/quantization.h"
#include "compression/quantize/quantize_settings.h"
#include "compression/scoring.h"
#include "compression/search/search_choices.h"
#include "core/base/context.h"
#include "core/base/log.h"
#include "core/graph/selection.h"
#include "core/runtime/simplify.h"
#include "core/settings/settings_document.h"
#include "quant/formats/weights.h"
#include "quant/layer.h"

namespace wring {
namespace {

constexpr const char* kStepsFile = "steps.yaml";

// The candidates and the winner are made from the very text that the user is given.
void read_plain_steps(const std::string& text,
                      const std::function<void(const std::string& kind, const Settings&)>& read) {
  SettingsDocument(text, "the search's plain steps", "/").read([&](const Settings& steps) {
    steps.declare(steps_key());
    for (const Settings& item : steps.items()) {
      const std::string kind = item.keys().front();
      read(kind, item[kind]);
    }
  });
}

std::vector<NamedStep> make_plain_steps(const std::string& text, const Target& target) {
  std::vector<NamedStep> steps;
  read_plain_steps(text, [&](const std::string& kind, const Settings& keys) {
    steps.push_back({kind, kind, make_step(kind, keys, target)});
  });
  return steps;
}

// Each layer gets its own copy of its weight.
void round_weights(Model& model, const std::set<std::string>& layers,
                   const Selection<LayerSettings>& selection) {
  widen_to_float32(model);
  simplify(model);
  const Graph original = model.graph;
  const GraphIndex index(original);
  NameMaker names(original);
  for_each_graph(model.graph, [&](Graph& graph) {
    for (Node& node : graph.nodes) {
      const std::optional<Layer> layer = find_layer(node, index);
      if (!layer || !layers.contains(node.name)) continue;
      const LayerSettings& settings = selection.settings(node);
      NumberFormat format = balanced_format((int64_t{1} << (settings.weight_bits - 1)) - 1);
      if (!settings.per_channel) format.block = NumberFormat::kWholeTensor;
      format.clips = settings.clip_weights;
      std::string& name = node.inputs[layer->weight_input] = names.make(node.name + "/rounded");
      graph.constants[name] = quantized_values(layer->weight, fit_weights(*layer, format));
      graph.constants[name].freeze();
    }
  });
}

// Makes candidates from passes that it runs once. Threads may share it.
class CandidateMaker {
 public:
  CandidateMaker(const Model& model, const SearchChoices& choices, const SearchSettings& settings,
                 const StepContext& context)
      : model_(model), choices_(choices), settings_(settings), context_(context) {
    if (settings.prune) {
      scores_ = score_for_pruning(model, choices.groups(), *settings.prune, context).scores;
    } else {
      calibration_.emplace(model, *settings.quantize, context, Reuse::kOtherOptions);
    }
  }

  Model make(const Tokens& tokens, Worker& alone) const {
    if (calibration_) return calibration_->finish(quantize_options(tokens)).model;
    Model model = pruned(tokens, alone);
    // Cutting moves the activations' ranges, so only the winner's are calibrated.
    if (settings_.quantize) {
      round_weights(model, choices_.quantized_layers(),
                    Selection<LayerSettings>(model, quantize_options(tokens)));
    }
    return model;
  }

 private:
  QuantizeOptions quantize_options(const Tokens& tokens) const {
    QuantizeOptions options;
    read_plain_steps(choices_.plain_steps(tokens), [&](const auto& kind, const Settings& keys) {
      if (kind == "prune") read_prune_settings(keys);  // a key that nobody reads is an error
      if (kind != "quantize") return;
      options = read_quantize_options(keys, context_.target);
      keys["repair"].flag(false);
    });
    return options;
  }

  Model pruned(const Tokens& tokens, Worker& alone) const {
    Model model = model_;
    ChannelGroups groups = choices_.groups();
    const KeptUnits kept = keep_best(groups, scores_, choices_.unit_counts(tokens));
    if (settings_.prune->repair.value_or(true)) {
      RepairOptions options = settings_.prune->repair_options;
      options.seed = context_.seed;
      repair(model, groups, kept, options, *context_.calibration, alone);
    }
    return cut(model, groups, kept);
  }

  const Model& model_;
  const SearchChoices& choices_;
  const SearchSettings& settings_;
  const StepContext& context_;
  UnitScores scores_;
  std::optional<Calibration> calibration_;
};

struct History {
  std::vector<SearchTrial> trials;
  std::vector<Verdict> verdicts;  // of each trial
  std::string metric;
  bool has_sqnr = true;
  bool by_metric = false;

  // A metric moves in steps, so the noise breaks its ties.
  double reward(const Verdict& verdict) const {
    constexpr double kTieBreak = 1e-9;
    if (!has_sqnr) return -verdict.drop;
    if (!by_metric) return decibels(verdict.noise);
    return kTieBreak * std::clamp(decibels(verdict.noise), -200.0, 200.0) - verdict.drop;
  }

  std::string describe(const Verdict& verdict) const {
    std::string score = fmt::format("{} {:.4g}", metric, verdict.score);
    const std::string sqnr = fmt::format("SQNR {:.2f} dB", decibels(verdict.noise));
    if (!has_sqnr) return score;
    return metric == "sqnr" ? sqnr : sqnr + " and " + score;
  }

  // The earliest of the best.
  size_t winner() const {
    return std::ranges::max_element(trials, {}, &SearchTrial::reward) - trials.begin();
  }
};

class SearchStep : public Step {
 public:
  explicit SearchStep(SearchSettings settings) : settings_(std::move(settings)) {}

  StepPlan plan(Model& model, const Target& target) const override {
    const SearchChoices choices(model, settings_, target, nullptr);
    const Tokens start = choices.space().start;
    StepPlan plan{.summary = fmt::format("{} choices, by {} with up to {} trials in rounds of {}, "
                                         "each with passes of its own on one rank",
                                         start.size(), controller(), settings_.search.trials,
                                         settings_.search.round),
                  .scores = true,
                  .files = {kStepsFile},
                  .settles = true};
    for (const NamedStep& plain : make_plain_steps(choices.plain_steps(start), target)) {
      StepPlan own;
      in_context(settings_.where, [&] { own = plain.step->plan(model, target); });
      plan.calibration_passes += own.calibration_passes;
      std::ranges::move(own.layers, std::back_inserter(plan.layers));
    }
    const std::optional<PruneSettings>& prune = settings_.prune;
    if (!prune || prune->criterion.value_or(Criterion::kTaylor) == Criterion::kTaylor) {
      ++plan.calibration_passes;
    } else if (prune->repair.value_or(true)) {
      plan.calibration_passes = std::max(plan.calibration_passes, 1);
    }
    return plan;
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    Model prepared = model;
    const SearchChoices choices(prepared, settings_, context.target, context.scoring);
    const History history = search(prepared, choices, context);
    const Tokens& winner = history.trials[history.winner()].tokens;

    const std::string steps = choices.plain_steps(winner);
    StepOutcome outcome{.summary = summarize(history, choices),
                        .files = {{kStepsFile, steps}},
                        .settled = {{"", steps}}};
    record_trials(history, choices, outcome);
    for (const NamedStep& plain : make_plain_steps(steps, context.target)) {
      StepOutcome own = plain.step->run(model, context);
      std::ranges::move(own.layers, std::back_inserter(outcome.layers));
      std::ranges::move(own.tensors, std::back_inserter(outcome.tensors));
      std::ranges::move(own.tables, std::back_inserter(outcome.tables));
    }
    return outcome;
  }

 private:
  std::string controller() const {
    return controller_names()[static_cast<size_t>(settings_.search.controller)];
  }

  History search(const Model& model, const SearchChoices& choices,
                 const StepContext& context) const {
    const Scoring scoring(model, context);
    const CandidateMaker maker(model, choices, settings_, context);
    History history{.metric = scoring.metric().name,
                    .has_sqnr = scoring.has_sqnr(),
                    .by_metric = settings_.by_metric};
    SearchOptions options = settings_.search;
    options.seed = context.seed;
    history.trials = run_search(choices.space(), options, [&](const std::vector<Tokens>& round) {
      const auto judge = [&](int64_t task, Worker& alone) {
        const Verdict verdict = scoring.judge(maker.make(round[task], alone), alone);
        return Tensors{Tensor::of(std::vector{verdict.score, verdict.drop, verdict.noise})};
      };
      std::vector<double> rewards;
      for (const Tensors& result : context.worker.map("searching", std::ssize(round), judge)) {
        const std::vector<double> values = result.front().to_vector<double>();
        rewards.push_back(
            history.reward(history.verdicts.emplace_back(values[0], values[1], values[2])));
      }
      const Verdict best = std::ranges::max(
          history.verdicts, {}, [&](const Verdict& verdict) { return history.reward(verdict); });
      log_info(fmt::format("search: {} of {} trials; the best has {}", history.verdicts.size(),
                           options.trials, history.describe(best)));
      return rewards;
    });
    return history;
  }

  std::string summarize(const History& history, const SearchChoices& choices) const {
    const size_t winner = history.winner();
    std::string text = fmt::format("of {} trials by {}, number {} won", history.trials.size(),
                                   controller(), winner + 1);
    for (const Limit& limit : settings_.limits) {
      text += fmt::format(", at {} {:.4g}", measure_keys()[static_cast<size_t>(limit.measure)],
                          choices.measure(limit.measure, history.trials[winner].tokens));
    }
    return fmt::format("{}: {} on the scoring data, where the uniform choice has {}", text,
                       history.describe(history.verdicts[winner]),
                       history.describe(history.verdicts.front()));
  }

  void record_trials(const History& history, const SearchChoices& choices,
                     StepOutcome& outcome) const {
    OutcomeTable trials{"trials",
                        {"trial", "round", "sqnr_db", "metric", "score", "drop", "choices"}};
    for (const Limit& limit : settings_.limits) {
      trials.columns.push_back(measure_keys()[static_cast<size_t>(limit.measure)]);
      outcome.trade_offs.push_back(
          {trials.columns.back(), history.has_sqnr ? std::nullopt : std::optional(history.metric)});
    }
    std::vector<std::vector<double>> points;
    for (size_t at = 0; at < history.trials.size(); ++at) {
      const SearchTrial& trial = history.trials[at];
      const Verdict& verdict = history.verdicts[at];
      trials.rows.push_back(
          {static_cast<int64_t>(at) + 1, trial.round + 1,
           history.has_sqnr ? OutcomeTable::Cell(decibels(verdict.noise)) : std::monostate(),
           history.metric, verdict.score, verdict.drop, choices.values(trial.tokens)});
      points.push_back({-trial.reward});
      const double quality = history.has_sqnr ? decibels(verdict.noise) : verdict.score;
      for (size_t limit = 0; limit < settings_.limits.size(); ++limit) {
        const double measure = choices.measure(settings_.limits[limit].measure, trial.tokens);
        points.back().push_back(measure);
        trials.rows.back().emplace_back(measure);
        outcome.trade_offs[limit].trials.push_back(
            {static_cast<int64_t>(at) + 1, measure, quality});
      }
    }
    std::vector<size_t> best_first = pareto_front(points);
    std::ranges::stable_sort(best_first, {}, [&](size_t at) { return points[at].front(); });
    OutcomeTable front{"pareto_front", trials.columns};
    for (const size_t at : best_first) {
      front.rows.push_back(trials.rows[at]);
      for (TradeOff& each : outcome.trade_offs) each.pareto_front.push_back(each.trials[at]);
    }
    outcome.tables = {choices.describe(history.trials[history.winner()].tokens), std::move(front),
                      std::move(trials)};
  }

  SearchSettings settings_;
};

}  // namespace

std::unique_ptr<Step> make_search_step(const Settings& settings, const Target& target) {
  return std::make_unique<SearchStep>(read_search_settings(settings, target));
}

}  // namespace wring
