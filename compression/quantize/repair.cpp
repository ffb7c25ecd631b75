#include "compression/quantize/repair.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "compression/effect/gradient_passes.h"
#include "compression/quantize/quantize_settings.h"
#include "compression/quantize/rounding_stage.h"
#include "compression/quantize/survey.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/graph/weight_bytes.h"
#include "quant/place/shared_weights.h"

namespace wring {
namespace {

// Past this much noise a model is far from linear, and a trial says nothing of the effects' scale.
constexpr double kRuinous = 0.1;
// A guess aims this far inside the goal.
constexpr double kAim = 0.9;
// The trials that go by the effects; later ones halve what is left.
constexpr int kGuidedTrials = 3;
// After so many, the first that meets the goal will do.
constexpr int kEnoughTrials = 6;
// So it will from the start for a model of this many bytes, whose trials are slow; and after a
// miss, the next guess aims this much further in.
constexpr int64_t kCostlyBytes = 300'000'000;
constexpr double kAimAfterCostlyMiss = 0.7;
// In the ladder's cost: a saving that is worth no further trial; and what the step's time counts
// for, to sweep through a whole model of so many bytes and to solve all of its layers.
constexpr double kPettySaving = 0.02;
constexpr double kCostOfSweep = 0.02;
constexpr double kCostOfSolving = 0.1;
constexpr double kBytesAtThoseCosts = 2e8;
// Likewise, by the multiply-add, for the pass that smoothing convolutions takes. One that costs
// under the petty saving is made on the chance. It may leave this much of their inputs' noise.
constexpr double kCostOfPass = 4e-13;
constexpr double kNoiseAfterSmoothing = 0.3;
// Of not meeting the goal.
constexpr double kCostOfFailing = 10;
// A bargain removes this share of the noise, and this many times its cost.
constexpr double kLeastBargain = 0.1;
constexpr double kBargainRatio = 6;
// Dynamic ranges must be foretold to remove this share of the noise, and each this share of that.
constexpr double kLeastDynamicGain = 0.15;
constexpr double kLeastSiteGain = 0.002;
// The samples that set a range flatter it. With this few, new ones are taken to be twice as noisy.
constexpr double kFlatteringSamples = 32;
// So on those samples, dynamic ranges may add this much noise and yet stay.
constexpr double kDynamicAllowance = 1.2;
// The rows of input for each column of weights: with fewer, a solver fits the samples' chance; and
// more gain it little.
constexpr double kFewestRowsToSolve = 4;
constexpr double kEnoughRowsToSolve = 32;
constexpr int64_t kFewestSamplesToSolve = 32;

// A tensor that is already good enough matters less.
std::vector<double> importance_of(const Departure& departure) {
  const double enough = std::clamp(departure.noise(), 1e-30, kRuinous * kRuinous);
  std::vector<double> importance;
  for (size_t at = 0; at < departure.noises.size(); ++at) {
    const double energy = departure.energies[at];
    // It shows no noise if its shape never stayed the same.
    const double noise = departure.noises[at];
    const double urgency = noise < 1e-12 ? 1 : std::clamp(noise / enough, 0.01, 1.0);
    importance.push_back(energy > 0 ? urgency / energy : 0);
  }
  return importance;
}

double cost_of_solving(const std::set<std::string>& layers, const Diagnosed& found) {
  double cost = 0;
  double unswept = 0;
  for (const RoundingSite& site : found.sites) {
    const auto work = site.is_weight() ? found.work.find(*site.readers.begin()) : found.work.end();
    if (work == found.work.end()) continue;
    unswept += work->second;
    if (!layers.contains(work->first)) continue;
    cost += kCostOfSweep * std::exchange(unswept, 0) + kCostOfSolving * work->second;
  }
  return cost;
}

}  // namespace

Repair::Repair(const Calibration& calibration, QuantizeOptions options, QuantizedModel start,
               const Departure& departure, Judgement standing, JudgeCandidate judge,
               LadderRules rules)
    : calibration_(calibration),
      given_(std::move(options)),
      judge_(std::move(judge)),
      rules_(rules),
      found_(survey(start, given_, calibration)),
      latest_(std::move(start)) {
  found_.effects = measure_effects(
      latest_->float_model, found_.sites, find_judged_tensors(calibration.float_model()),
      importance_of(departure), calibration.samples(), EffectLook::kClose, calibration.context());
  rebuild_ladder();
  const double foretold = ladder_->noise(0);
  log_debug(fmt::format("the effects foretell a noise of {:.3g}", foretold));
  if (!rules_.overrules_keys) {
    slack_ = 2 * ladder_->noise(ladder_->size()) * std::max(standing.noise / foretold, 1.0);
  }
  chosen_ = {0, {standing.noise, standing.allowed + slack_}, foretold};
}

bool Repair::might_gain_by_smoothing() const {
  if (chosen_.standing.holds()) return false;
  Diagnosed smoothed = found_;
  bool has_sites = false;
  for (size_t at = 0; at < found_.sites.size(); ++at) {
    const RoundingSite& site = found_.sites[at];
    if (!site.is_weight() && site.has_channels_first && !site.readers.empty()) {
      smoothed.effects[at].noise *= kNoiseAfterSmoothing;
      has_sites = true;
    }
  }
  const double cost = kCostOfPass * calibration_.samples().multiply_adds() *
                      static_cast<double>(calibration_.context().calibration->sample_count());
  const double saving = cost_of_goal(*ladder_) -
                        cost_of_goal(Ladder(smoothed, calibration_.context().target, rules_));
  return has_sites && saving + kPettySaving > std::min(cost, kCostOfSolving + kPettySaving);
}

double Repair::cost_of_goal(const Ladder& ladder) const {
  const double wanted = wanted_after(chosen_);
  const size_t rungs = ladder.reaching(wanted);
  return ladder.cost(rungs) +
         kCostOfFailing * std::max(std::log(ladder.noise(rungs) / wanted), 0.0);
}

QuantizeOptions Repair::options_at(size_t rungs) const {
  std::map<std::string, Fineness> changed = ladder_->precisions(rungs);
  for (const std::string& node : dynamic_) changed.try_emplace(node, Fineness::kAsGiven);
  for (const std::string& node : solved_) changed.try_emplace(node, Fineness::kAsGiven);
  QuantizeOptions options = given_;
  std::vector<Override> added;
  for (const auto& [node, precision] : changed) {
    if (precision == Fineness::kFloat) {
      options.exclude.push_back({node});
      continue;
    }
    const LayerSettings settings = raised_to(precision, found_.layers.at(node), rules_);
    auto alike = std::ranges::find(added, settings, &Override::settings);
    if (alike == added.end()) alike = added.insert(alike, {{}, settings});
    alike->patterns.push_back({node});
  }
  options.overrides.insert(options.overrides.end(), added.begin(), added.end());
  return options;
}

QuantizedModel Repair::candidate(size_t rungs) {
  const QuantizeOptions options = options_at(rungs);
  if (!solution_ && methods_in(options) != std::set{RoundingMethod::kNearest}) {
    // A rounding that makes up for an earlier layer's error does harm once that layer is raised.
    QuantizedModel solved = calibration_.finish_together(options_at(0));
    StepContext context = calibration_.context();
    const auto few = calibration_.samples().some(samples_to_solve_on_);
    if (samples_to_solve_on_ > 0) context.calibration = few.get();
    run_rounding(solved, options_at(0), context, Aim::kOwnOutput);
    solution_ = std::move(solved.model);
  }
  QuantizedModel result = calibration_.finish_together(options);
  if (solution_) {
    borrow_rounding(result, options, *solution_);
    plan_rounding(result, options);
  }
  return result;
}

Repair::Attempt Repair::attempt(const std::string& trial, size_t rungs) {
  latest_.reset();
  latest_ = candidate(rungs);
  Judgement standing = judge_(trial, latest_->model);
  standing.allowed += slack_;
  log_debug(fmt::format("the effects foretold a noise of {:.3g}, at a cost of {:.3f}",
                        ladder_->noise(rungs), ladder_->cost(rungs)));
  return {rungs, standing, ladder_->noise(rungs)};
}

double Repair::wanted_after(const Attempt& last) const {
  const auto [noise, allowed] = last.standing;
  const bool tells_scale = rules_.overrules_keys || noise < kRuinous;
  return kAim * allowed * (tells_scale ? last.foretold / std::max(noise, 1e-30) : 1);
}

void Repair::range_dynamically() {
  if (!calibration_.context().target.has_dynamic_activations) return;
  const double scale = chosen_.standing.holds() ? chosen_.foretold : wanted_after(chosen_);
  const auto samples = static_cast<double>(calibration_.context().calibration->sample_count());
  const double on_new_data = 1 + kFlatteringSamples / std::max(samples, kFlatteringSamples / 2);
  const Diagnosed before = found_;
  double gain = 0;
  for (size_t at = 0; at < found_.sites.size(); ++at) {
    const RoundingSite& site = found_.sites[at];
    SiteEffect& effect = found_.effects[at];
    const auto is_free = [&](const std::string& node) {
      return may_become_dynamic(found_.layers.at(node), rules_) && !found_.pinned.contains(node);
    };
    const double own_gain = on_new_data * effect.noise - effect.other_noise;
    if (!site.could_be_dynamic || !std::ranges::all_of(site.readers, is_free) ||
        own_gain < kLeastSiteGain * scale) {
      continue;
    }
    gain += own_gain;
    effect.noise = effect.other_noise;
    for (const std::string& node : site.readers) found_.layers.at(node).ranges = Ranges::kDynamic;
    dynamic_.insert(site.readers.begin(), site.readers.end());
  }
  if (gain >= kLeastDynamicGain * scale) {
    rebuild_ladder();
    if (!is_near_goal()) {
      latest_.reset();
      return;
    }
    const Attempt tried = attempt("dynamic ranges", 0);
    if (tried.standing.noise < kDynamicAllowance * chosen_.standing.noise) {
      chosen_ = tried;
      return;
    }
    latest_.reset();
  }
  found_ = before;
  dynamic_.clear();
  rebuild_ladder();
}

// By layer that can be solved: the samples that give it as many rows of input as it has columns.
std::map<std::string, double> Repair::samples_for_each_column() const {
  const Graph& graph = calibration_.float_model().graph;
  const GraphIndex index(graph);
  // Solving one of those would have it stored twice.
  const std::set<std::string> tied = find_tied_weights(graph, index);
  std::map<std::string, double> needs;
  for (const Node& node : graph.nodes) {
    const std::optional<Layer> layer = find_layer(node, index);
    if (!layer || !layer->matrix() || !found_.work.contains(node.name) ||
        tied.contains(layer->weight_name()) || layer->is_shared(index))
      continue;
    const double rows = found_.work.at(node.name) * calibration_.samples().multiply_adds() /
                        static_cast<double>(layer->weight.size());
    needs[node.name] = static_cast<double>(layer->matrix()->columns()) / rows;
  }
  return needs;
}

// The layers whose weights may be solved, the most harmful first.
std::vector<std::string> Repair::harmful_weights(const std::map<std::string, double>& needs) const {
  const auto samples = static_cast<double>(calibration_.context().calibration->sample_count());
  std::set<std::string> in_integers;
  std::multimap<double, std::string, std::greater<>> by_noise;
  for (const RoundingSite& site : found_.sites) {
    if (!site.is_weight()) in_integers.insert(site.readers.begin(), site.readers.end());
  }
  for (size_t at = 0; at < found_.sites.size(); ++at) {
    if (!found_.sites[at].is_weight()) continue;
    const std::string& node = *found_.sites[at].readers.begin();
    const LayerSettings& settings = found_.layers.at(node);
    if (!needs.contains(node) || kFewestRowsToSolve * needs.at(node) > samples ||
        !in_integers.contains(node) || found_.pinned.contains(node) ||
        settings.rounding != RoundingMethod::kNearest ||
        (settings.given.rounding && !rules_.overrules_keys)) {
      continue;
    }
    by_noise.emplace(found_.effects[at].noise, node);
  }
  std::vector<std::string> layers;
  layers.reserve(by_noise.size());
  for (const auto& [noise, node] : by_noise) layers.push_back(node);
  return layers;
}

void Repair::solve_weights(RoundingMethod method) {
  if (chosen_.standing.holds()) return;
  const double wanted = wanted_after(chosen_);
  const std::map<std::string, double> needs = samples_for_each_column();
  const std::vector<std::string> harmful = harmful_weights(needs);
  const double size =
      0.1 + static_cast<double>(weight_bytes(calibration_.float_model())) / kBytesAtThoseCosts;
  Diagnosed solved = found_;
  std::set<std::string> best;
  double least = HUGE_VAL;
  for (size_t count = 0, done = 0; done == 0 || done < harmful.size(); count = 2 * count + 1) {
    for (; done < std::min(count, harmful.size()); ++done) {
      solved.layers.at(harmful[done]).rounding = method;
    }
    const Ladder ladder(solved, calibration_.context().target, rules_);
    const size_t rungs = ladder.reaching(wanted);
    // Layers that must be raised whatever their rounding are not worth solving.
    std::set<std::string> layers(harmful.begin(), harmful.begin() + static_cast<ptrdiff_t>(done));
    for (const auto& [node, precision] : ladder.precisions(rungs)) layers.erase(node);
    const double cost = cost_of_goal(ladder) + size * cost_of_solving(layers, found_);
    if (cost < least) std::tie(least, best) = std::pair(cost, layers);
    if (harmful.empty()) break;
  }
  if (best.empty()) return;
  double samples = kFewestSamplesToSolve;
  for (const std::string& node : best) {
    found_.layers.at(node).rounding = method;
    samples = std::max(samples, kEnoughRowsToSolve * needs.at(node));
  }
  if (methods_in(given_) == std::set{RoundingMethod::kNearest}) {
    samples_to_solve_on_ = static_cast<int64_t>(samples);
  }
  solved_ = best;
  latest_.reset();
  solution_.reset();
  rebuild_ladder();
  if (is_near_goal()) chosen_ = attempt("error feedback", 0);
}

// Far from it, a trial would show only the noise that is left elsewhere.
bool Repair::is_near_goal() const {
  return chosen_.standing.holds() || ladder_->noise(0) < 1.5 * wanted_after(chosen_);
}

std::optional<size_t> Repair::next_count(const Attempt& last, size_t least, int trials) const {
  const bool has_passed = chosen_.standing.holds();
  const bool is_costly =
      !rules_.overrules_keys && weight_bytes(calibration_.float_model()) >= kCostlyBytes;
  if (is_costly && has_passed) return std::nullopt;
  const double aim = is_costly && trials > 0 ? kAimAfterCostlyMiss : 1;
  const size_t guess = with_bargains(ladder_->reaching(aim * wanted_after(last)));
  if (!has_passed) {
    if (least > ladder_->size()) return std::nullopt;
    return std::clamp(std::max(guess, trials < kGuidedTrials ? 0 : 2 * least), least,
                      ladder_->size());
  }
  if (trials >= kEnoughTrials || least >= chosen_.rungs ||
      (last.standing.holds() && guess >= chosen_.rungs) ||
      ladder_->cost(chosen_.rungs) - ladder_->cost(least) < kPettySaving) {
    return std::nullopt;
  }
  return trials < kGuidedTrials ? std::clamp(guess, least, chosen_.rungs - 1)
                                : std::midpoint(least, chosen_.rungs - 1);
}

void Repair::raise_layers() {
  if (chosen_.standing.holds()) return;
  // Other means may have changed the model since it was tried.
  size_t least = chosen_.foretold == ladder_->noise(0) ? 1 : 0;
  Attempt last = chosen_;
  for (int trials = 0; const auto count = next_count(last, least, trials); ++trials) {
    last = attempt(
        fmt::format("raising {}", count_of(std::ssize(ladder_->precisions(*count)), "layer")),
        *count);
    // Where the goal is out of reach, only a clear gain is worth a cost.
    const bool is_better =
        rules_.overrules_keys || last.standing.noise < 0.8 * chosen_.standing.noise;
    if (last.standing.holds() || (!chosen_.standing.holds() && is_better)) {
      chosen_ = last;
    } else {
      latest_.reset();
    }
    if (!last.standing.holds()) least = *count + 1;
  }
}

size_t Repair::with_bargains(size_t count) const {
  if (rules_.overrules_keys) return count;
  for (; count < ladder_->size(); ++count) {
    const double gain = 1 - ladder_->noise(count + 1) / ladder_->noise(count);
    const double cost = ladder_->cost(count + 1) - ladder_->cost(count);
    if (gain < std::max(kLeastBargain, kBargainRatio * cost)) break;
  }
  return count;
}

void Repair::take_bargains() {
  const size_t count = with_bargains(chosen_.rungs);
  if (count == chosen_.rungs) return;
  const Attempt tried = attempt("raising a few cheap layers", count);
  if (tried.standing.noise < (1 - kLeastBargain) * chosen_.standing.noise) {
    chosen_ = tried;
  } else {
    latest_.reset();
  }
}

bool Repair::raise_more(size_t rungs) {
  latest_.reset();
  const size_t before =
      std::exchange(chosen_.rungs, std::min(chosen_.rungs + rungs, ladder_->size()));
  return chosen_.rungs > before;
}

QuantizedModel Repair::finish() {
  if (!latest_) return candidate(chosen_.rungs);
  return *std::exchange(latest_, std::nullopt);
}

}  // namespace wring
