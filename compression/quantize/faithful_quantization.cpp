#include "compression/quantize/faithful_quantization.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "compression/effect/gradient_passes.h"
#include "compression/quantize/layer_effects.h"
#include "compression/quantize/repair.h"
#include "compression/quantize/survey.h"
#include "compression/quantize/weight_range.h"
#include "compression/scoring.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "quant/lower/qdq.h"

namespace wring {
namespace {

// In dB over the fidelity. The first look has few samples, and must be this far clear of it.
constexpr double kClearMargin = 3;
// Up to this, a model of products still takes the means that cost next to nothing.
constexpr double kFreeMargin = 8;
// Of the multiply-adds, the share that must be able to take dynamic ranges for that.
constexpr double kLeastDynamicWork = 0.25;
// A first look that is this far short of the fidelity needs no second.
constexpr double kClearShortfall = 6;
// Smoothed convolutions stay if they leave no more than this share of the noise.
constexpr double kSmoothedNoise = 0.8;

double noise_at(double sqnr) { return std::pow(10, -sqnr / 10); }

// In dB. The fewer the samples that set the ranges, the more they flatter the result.
double allowance_for(const Dataset& calibration) {
  return std::clamp(16 / static_cast<double>(calibration.sample_count()) - 0.25, 0.0, 1.5);
}

// Those that an earlier step or tool quantized count too.
double integer_work(const Model& quantized, const std::map<std::string, double>& shares) {
  const GraphIndex index(quantized.graph);
  double work = 0;
  for_each_node(quantized.graph, [&](const Node& node) {
    if (!shares.contains(node.name)) return;
    const Node* weights = index.producer(node.input(1));
    const bool has_integer_weights = comes_from_quantizer(node.input(1), index) &&
                                     !(is_product(node) && is_stored_weight(*weights));
    if (is_quantized_operator(node) ||
        (has_integer_weights && comes_from_quantizer(node.input(0), index))) {
      work += shares.at(node.name);
    }
  });
  return work;
}

class FaithfulQuantization {
 public:
  FaithfulQuantization(Model model, QuantizeOptions options, double fidelity,
                       const StepContext& context)
      : options_(std::move(options)),
        fidelity_(fidelity + allowance_for(*context.calibration)),
        context_(context),
        calibration_(std::move(model), options_, context, Reuse::kNone),
        judged_(find_judged_tensors(calibration_.float_model())) {}

  StepOutcome run(Model& written) {
    StepOutcome outcome = quantize_and_repair(written);
    if (full_range_) outcome.tables.push_back(std::move(*full_range_));
    return outcome;
  }

 private:
  StepOutcome quantize_and_repair(Model& written) {
    QuantizedModel result = calibration_.quantize(options_);
    if (judged_.empty()) return adopt(std::move(result), written);
    look_at(calibration_.samples().first_look());
    Judgement standing = judge("a first look", result.model);
    full_range_ = try_full_weight_range(calibration_, options_, *check_, standing.noise);
    const Diagnosed found = survey(result, options_, calibration_);
    const bool has_free_means = dynamic_work(found) >= kLeastDynamicWork;
    const auto needs_work = [&](double margin) {
      return standing.noise > noise_at(fidelity_ + (has_free_means ? kFreeMargin : margin));
    };
    if (needs_work(kClearMargin) && (has_free_means || can_raise(found))) {
      look_at(calibration_.samples().close_look());
      if (standing.noise < noise_at(fidelity_ - kClearShortfall)) {
        standing = judge("a close look", result.model);
      }
      if (needs_work(0)) return repaired(std::move(result), standing, written);
    }
    const std::vector<SiteEffect> effects =
        measure_effects(result.float_model, found.sites, judged_, equal_importance(departure_),
                        calibration_.samples(), EffectLook::kBrief, calibration_.context());
    StepOutcome outcome = conclude(std::move(result), standing, nullptr, written);
    record_effects(found.sites, effects, {}, outcome);
    return outcome;
  }

  void look_at(std::unique_ptr<Dataset> samples) {
    check_.emplace(calibration_.float_model(), judged_, std::move(samples));
  }

  Judgement judge(const std::string& trial, const Model& candidate) {
    departure_ = check_->measure(candidate, context_.worker);
    log_info(fmt::format("{}: {:.1f} dB on {}", trial, decibels(departure_.noise()),
                         count_of(check_->sample_count(), "sample")));
    return {departure_.noise(), noise_at(fidelity_)};
  }

  double dynamic_work(const Diagnosed& found) const {
    if (!context_.target.has_dynamic_activations) return 0;
    const auto is_free = [&](const std::string& node) {
      return may_become_dynamic(found.layers.at(node), {});
    };
    double work = 0;
    for (const RoundingSite& site : found.sites) {
      if (!site.could_be_dynamic || !std::ranges::all_of(site.readers, is_free)) continue;
      for (const std::string& node : site.readers)
        work += found.work.contains(node) ? found.work.at(node) : 0;
    }
    return work;
  }

  bool can_raise(Diagnosed found) const {
    found.effects.assign(found.sites.size(), {1, 1});
    return Ladder(found, context_.target, {}).size() > 0;
  }

  std::unique_ptr<Repair> begin_repair(QuantizedModel result, const Judgement& standing) {
    const JudgeCandidate by_fidelity = [this](const std::string& trial, const Model& candidate) {
      return judge(trial, candidate);
    };
    return std::make_unique<Repair>(calibration_, options_, std::move(result), departure_, standing,
                                    by_fidelity, LadderRules());
  }

  void smooth_convolutions(std::unique_ptr<Repair>& repair) {
    if (options_.smooth.is_given || !repair->might_gain_by_smoothing()) return;
    QuantizeOptions options = options_;
    options.smooth.scope = Smoothing::kLayers;
    calibration_.observe_for(options);
    QuantizedModel result = calibration_.quantize(options);
    const Judgement standing = judge("smoothing convolutions", result.model);
    if (standing.noise > kSmoothedNoise * repair->standing().noise) return;
    options_ = options;
    is_smoothed_ = true;
    repair.reset();
    repair = begin_repair(std::move(result), standing);
  }

  StepOutcome repaired(QuantizedModel start, const Judgement& standing, Model& written) {
    std::unique_ptr<Repair> repair = begin_repair(std::move(start), standing);
    smooth_convolutions(repair);
    repair->range_dynamically();
    repair->solve_weights(RoundingMethod::kGptq);
    repair->raise_layers();
    if (repair->standing().noise > noise_at(fidelity_ + kFreeMargin)) repair->take_bargains();
    return conclude(repair->finish(), repair->standing(), repair.get(), written);
  }

  StepOutcome conclude(QuantizedModel result, const Judgement& standing, const Repair* repair,
                       Model& written) const {
    const double work = integer_work(result.model, calibration_.samples().work());
    const bool has_floats = std::ranges::any_of(
        result.placed, [](const auto& each) { return each.second.settings.has_small_floats(); });
    StepOutcome outcome = adopt(std::move(result), written);
    std::vector<std::string> parts{
        fmt::format("compressed {} of {} layers",
                    std::ranges::count(outcome.layers, true, &LayerOutcome::compressed),
                    outcome.layers.size()),
        fmt::format("{:.0f}% of the multiply-adds are {}", std::floor(100 * work + 1e-6),
                    has_floats ? "quantized" : "integer"),
        fmt::format("{:.1f} dB on {}", decibels(standing.noise),
                    count_of(check_->sample_count(), "calibration sample"))};
    if (is_smoothed_) parts.emplace_back("convolutions smoothed");
    if (repair != nullptr) {
      if (std::string done = repair->describe(); !done.empty()) parts.push_back(std::move(done));
      repair->record(outcome);
    }
    outcome.summary = fmt::format("{}", fmt::join(parts, "; "));
    return outcome;
  }

  QuantizeOptions options_;
  double fidelity_;
  const StepContext& context_;
  Calibration calibration_;
  std::vector<JudgedTensor> judged_;
  std::optional<Fidelity> check_;
  Departure departure_;  // of the last candidate
  std::optional<OutcomeTable> full_range_;
  bool is_smoothed_ = false;
};

}  // namespace

StepOutcome quantize_faithfully(Model& model, const QuantizeOptions& options, double fidelity,
                                const StepContext& context) {
  return FaithfulQuantization(std::move(model), options, fidelity, context).run(model);
}

}  // namespace wring
