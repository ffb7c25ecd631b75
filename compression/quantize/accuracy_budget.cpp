#include "compression/quantize/accuracy_budget.h"

#include <algorithm>

#include "compression/pipeline.h"
#include "compression/quantize/layer_sensitivity.h"
#include "compression/quantize/precision_ladder.h"
#include "compression/quantize/quantize_settings.h"
#include "compression/quantize/rounding_stage.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"

namespace wring {
namespace {

// A remedy that does not meet the budget stays only if it takes a tenth off the noise.
constexpr double kWorthwhileNoise = 0.9;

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
    PrecisionLadder ladder(base.calibration->float_model(), base.options, *context_.scoring);
    Changes raised = holds(base.verdict) ? Changes() : raise_layers(base, ladder);

    // Calibrating for other layers moves a result a little, so the plain run has the last word.
    for (size_t more = 1;; more *= 2) {
      const QuantizeOptions options = ladder.options(raised);
      QuantizedModel result = quantize(model_, options, context_);
      const Verdict verdict =
          judge("confirming " + ladder.describe(raised), result.model, Margins::kFind);
      if (!is_ranked_ && (!holds(verdict) || budget_.reports_sensitivity))
        rank_layers(base, ladder);
      if (!holds(verdict) && ladder.add_next(raised, more)) continue;
      StepOutcome outcome = adopt(std::move(result), written);
      outcome.settled = options_as_keys(options);
      explain(outcome, base, ladder, raised, verdict);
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

  bool holds(const Verdict& verdict) const {
    return is_within(verdict.drop, budget_.max_drop, verdict.score);
  }

  Verdict judge(const std::string& trial, const Model& candidate,
                Margins margins = Margins::kSkip) {
    const Verdict verdict =
        scoring_.judge(deployable(candidate, context_.target), context_.worker, margins);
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
    QuantizedModel result = candidate.calibration->finish(candidate.options);
    run_rounding(result, candidate.options, context_);
    candidate.verdict = judge(trial, result.model);
    return candidate;
  }

  Remedied apply_remedies(const QuantizeOptions& given) {
    Remedied best = tried("as given", {.options = given});
    for (const Remedy* remedy : budget_.remedies) {
      if (holds(best.verdict)) break;
      Remedied next{.options = best.options, .remedies = best.remedies};
      if (!remedy->apply(next.options)) continue;
      if (!remedy->recalibrates) next.calibration = best.calibration;
      next.remedies.push_back(remedy->name);
      next = tried("adding " + remedy->name, std::move(next));
      if (holds(next.verdict) || next.verdict.noise < kWorthwhileNoise * best.verdict.noise) {
        best = std::move(next);
      }
    }
    return best;
  }

  // Fills the ladder. Layers go to float only after all have 8 bits, so they are ranked as they
  // would be then. Returns the number of rungs that lead to 8 bits.
  size_t rank_layers(const Remedied& base, PrecisionLadder& ladder) {
    is_ranked_ = true;
    const SensitivityAnalysis analysis(model_, budget_.sensitivity_samples, context_);
    sensitivity_ = analysis.measure(*base.calibration, base.options);
    ladder.add_wider(sensitivity_);
    const size_t wider = ladder.size();
    ladder.add_float(
        wider == 0 ? sensitivity_
                   : analysis.measure(*base.calibration, ladder.options(first_changes(wider))),
        budget_.max_float);
    return wider;
  }

  Changes raise_layers(const Remedied& base, PrecisionLadder& ladder) {
    const size_t wider = rank_layers(base, ladder);
    // A rounding that makes up for an earlier layer's error does harm once that layer is raised.
    QuantizedModel solved = base.calibration->finish(base.options);
    run_rounding(solved, base.options, context_, Aim::kOwnOutput);
    std::map<Changes, bool> known{{{}, false}};
    const Suffices suffices = [&](const Changes& raised) {
      if (known.contains(raised)) return known.at(raised);
      const QuantizeOptions options = ladder.options(raised);
      QuantizedModel candidate = base.calibration->finish(options);
      borrow_rounding(candidate, options, solved.model);
      return known[raised] = holds(judge("trying " + ladder.describe(raised), candidate.model));
    };
    std::optional<size_t> count = leading_run(0, wider, suffices);
    if (!count) count = leading_run(wider, ladder.size(), suffices);
    return count ? without_needless(first_changes(*count), suffices) : first_changes(ladder.size());
  }

  void explain(StepOutcome& outcome, const Remedied& base, const PrecisionLadder& ladder,
               const Changes& raised, const Verdict& verdict) const {
    const std::string changes =
        fmt::format("{} and {}", base.remedies.empty() ? "no remedy" : join(base.remedies),
                    ladder.describe(raised));
    const std::string margin = verdict.margin ? fmt::format(" ± {:.2g}", *verdict.margin) : "";
    const std::string drop =
        fmt::format("{} drops by {:.4g}{} on {} samples", scoring_.metric().name, verdict.drop,
                    margin, context_.scoring->sample_count());
    outcome.summary = fmt::format("{}, with {}", drop, changes);
    if (!holds(verdict)) {
      outcome.missed = fmt::format(
          "max_drop {} cannot be met, even with all the layers raised that may be; allow a greater "
          "drop{}, or follow this step with `distill` or `train`",
          budget_.max_drop, budget_.max_float < 1 ? " or `max_float`" : "");
    }
    outcome.tables = {trials_, ladder.table(raised)};
    record_sensitivity(sensitivity_, outcome);
  }

  const AccuracyBudget& budget_;
  const Model& model_;
  const StepContext& context_;
  const Scoring scoring_;
  OutcomeTable trials_{"trials", {"trial", "drop", "sqnr_db", "within_budget"}};
  std::vector<LayerSensitivity> sensitivity_;
  bool is_ranked_ = false;
};

}  // namespace

StepOutcome quantize_within(const AccuracyBudget& budget, const QuantizeOptions& options,
                            Model& model, const StepContext& context) {
  const Model given = model;
  return BudgetSearch(budget, given, context).run(options, model);
}

}  // namespace wring
