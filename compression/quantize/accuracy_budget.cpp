#include "compression/quantize/accuracy_budget.h"

#include <algorithm>
#include <cmath>

#include "compression/pipeline.h"
#include "compression/quantize/quantize_settings.h"
#include "compression/quantize/remedies.h"
#include "compression/quantize/repair.h"
#include "compression/scoring.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"

namespace wring {
namespace {

// A remedy that does not meet the budget stays only if it takes a tenth off the noise.
constexpr double kWorthwhileNoise = 0.9;
// One trial's drop says no more of the noise that would do than that it lies within this factor.
constexpr double kWidestGuess = 8;

// The model with every layer at its own precision, and some of the remedies.
struct Remedied {
  QuantizeOptions options;
  std::shared_ptr<const Calibration> calibration;
  Verdict verdict;
  std::vector<std::string> remedies;
};

class BudgetSearch {
 public:
  BudgetSearch(const AccuracyBudget& budget, const Model& model, const StepContext& context)
      : budget_(budget), model_(model), context_(context), scoring_(model, context) {}

  StepOutcome run(const QuantizeOptions& given, Model& written) {
    warn_of_percentage();
    const Remedied base = apply_remedies(given);
    std::optional<Repair> repair;
    if (!holds(base.verdict)) raise_layers(base, repair);

    // Calibrating for other layers moves a result a little, so the plain run has the last word.
    for (size_t more = 1;; more *= 2) {
      const QuantizeOptions options = repair ? repair->options() : base.options;
      QuantizedModel result = quantize(model_, options, context_);
      const Verdict verdict = judge("confirming", result.model);
      if (!holds(verdict) && !repair)
        raise_layers({base.options, base.calibration, verdict}, repair);
      if (!holds(verdict) && repair && repair->raise_more(more)) continue;
      StepOutcome outcome = adopt(std::move(result), written);
      outcome.settled = options_as_keys(options);
      explain(outcome, base, repair, verdict);
      return outcome;
    }
  }

 private:
  // Scores that rise as they improve are shares, or a cosine.
  void warn_of_percentage() const {
    const MetricOptions& metric = scoring_.metric();
    if (budget_.max_drop < 1 || !metric_traits(metric).higher_is_better) return;
    log_warning(
        fmt::format("{0} is at most 1, so max_drop {1} allows it to fall to 0; for {1}%, write {2}",
                    metric.name, budget_.max_drop, budget_.max_drop / 100));
  }

  bool allows(const std::string& remedy) const {
    return std::ranges::count(budget_.remedies, remedy) > 0;
  }

  // So that the budget holds on other samples too, the whole of the drop's interval must be in it.
  static double greatest_drop(const Verdict& verdict) {
    const double margin = verdict.margin.value_or(0);
    return verdict.drop + (std::isfinite(margin) ? margin : 0);
  }

  bool holds(const Verdict& verdict) const {
    return is_within(greatest_drop(verdict), budget_.max_drop, verdict.score);
  }

  // A drop mostly grows as the noise does, or as its root.
  Judgement standing_of(const Verdict& verdict) const {
    const double noise = std::clamp(verdict.noise, 1e-30, 1e30);
    const double room = std::pow(budget_.max_drop / std::max(greatest_drop(verdict), 1e-30), 1.5);
    return {noise, noise * (holds(verdict) ? std::clamp(room, 1.0, kWidestGuess)
                                           : std::clamp(room, 1 / kWidestGuess, 0.9))};
  }

  Verdict judge(const std::string& trial, const Model& candidate) {
    const Verdict verdict =
        scoring_.judge(deployable(candidate, context_.target), context_.worker, Margins::kFind);
    log_info(fmt::format("{}: {} drops by {:.4g}, SQNR {:.1f} dB", trial, scoring_.metric().name,
                         verdict.drop, decibels(verdict.noise)));
    trials_.rows.push_back({trial, verdict.drop, decibels(verdict.noise), holds(verdict)});
    return verdict;
  }

  // Calibrates if `candidate` has no calibration.
  Remedied tried(const std::string& trial, Remedied candidate) {
    if (!candidate.calibration) {
      candidate.calibration = std::make_shared<const Calibration>(model_, candidate.options,
                                                                  context_, Reuse::kOtherOptions);
    }
    candidate.verdict = judge(trial, candidate.calibration->quantize(candidate.options).model);
    return candidate;
  }

  Remedied apply_remedies(const QuantizeOptions& given) {
    Remedied best = tried("as given", {.options = given});
    for (const Remedy& remedy : remedies()) {
      if (holds(best.verdict)) break;
      if (!allows(remedy.name)) continue;
      Remedied next{.options = best.options, .remedies = best.remedies};
      if (!remedy.apply(next.options)) continue;
      if (!remedy.recalibrates) next.calibration = best.calibration;
      next.remedies.push_back(remedy.name);
      next = tried("adding " + remedy.name, std::move(next));
      if (holds(next.verdict) || next.verdict.noise < kWorthwhileNoise * best.verdict.noise) {
        best = std::move(next);
      }
    }
    return best;
  }

  void raise_layers(const Remedied& base, std::optional<Repair>& repair) {
    const Calibration& calibration = *base.calibration;
    const std::vector<JudgedTensor> judged = find_judged_tensors(calibration.float_model());
    if (judged.empty()) return;
    QuantizedModel start = calibration.finish_together(base.options);
    const Departure departure =
        Fidelity(calibration.float_model(), judged, calibration.samples().first_look())
            .measure(start.model, context_.worker);
    const JudgeCandidate by_drop = [this](const std::string& trial, const Model& candidate) {
      return standing_of(judge(trial, candidate));
    };
    repair.emplace(calibration, base.options, std::move(start), departure,
                   standing_of(base.verdict), by_drop, LadderRules{true, budget_.max_float, true});
    if (allows("dynamic")) repair->range_dynamically();
    if (allows("adaround") || allows("gptq")) {
      repair->solve_weights(allows("adaround") ? RoundingMethod::kAdaRound : RoundingMethod::kGptq);
    }
    repair->raise_layers();
  }

  void explain(StepOutcome& outcome, const Remedied& base, const std::optional<Repair>& repair,
               const Verdict& verdict) const {
    const std::string raised = repair ? repair->describe() : "";
    const std::string changes =
        fmt::format("{} and {}", base.remedies.empty() ? "no remedy" : join(base.remedies),
                    raised.empty() ? "no layer raised" : raised);
    const std::string margin = verdict.margin ? fmt::format(" ± {:.2g}", *verdict.margin) : "";
    const std::string drop =
        fmt::format("{} drops by {:.4g}{} on {} samples", scoring_.metric().name, verdict.drop,
                    margin, context_.scoring->sample_count());
    outcome.summary = fmt::format("{}, with {}", drop, changes);
    if (!is_within(verdict.drop, budget_.max_drop, verdict.score)) {
      outcome.missed = fmt::format(
          "max_drop {} cannot be met, even with all the layers raised that may be; allow a greater "
          "drop{}, or follow this step with `distill` or `train`",
          budget_.max_drop, budget_.max_float < 1 ? " or `max_float`" : "");
    }
    if (outcome.missed.empty() && !holds(verdict)) {
      log_warning(fmt::format("these samples are too few to show that max_drop {} holds on others",
                              budget_.max_drop));
    }
    outcome.tables = {trials_};
    if (repair) {
      repair->record(outcome);
    } else {
      outcome.tables.push_back({"raised"});
    }
  }

  const AccuracyBudget& budget_;
  const Model& model_;
  const StepContext& context_;
  const Scoring scoring_;
  OutcomeTable trials_{"trials", {"trial", "drop", "sqnr_db", "within_budget"}};
};

}  // namespace

StepOutcome quantize_within(const AccuracyBudget& budget, const QuantizeOptions& options,
                            Model& model, const StepContext& context) {
  const Model given = model;
  // Dynamic activations need no calibration data, but measuring their effects needs some samples.
  StepContext with_samples = context;
  if (context.calibration == nullptr) with_samples.calibration = context.scoring;
  return BudgetSearch(budget, given, with_samples).run(options, model);
}

}  // namespace wring
