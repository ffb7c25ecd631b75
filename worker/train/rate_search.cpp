#include "worker/train/rate_search.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/base/arithmetic.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "worker/pass/resumable.h"

namespace wring {
namespace {

// The constants were fitted to trials of 20 steps, for runs of 500.
constexpr int64_t kLongestTrial = 20;
constexpr int64_t kShortestTrial = 8;
constexpr int64_t kRunOverTrial = 25;
constexpr size_t kMostTrials = 8;
constexpr double kFactorIfRounded = 0.5;
constexpr double kPowerOfLength = -0.25;  // for longer runs

// Rates that are half a decade apart, numbered from the usual one, and what their trials gave.
class RateLadder {
 public:
  RateLadder(double usual_rate, double given_loss, double tolerance)
      : usual_rate_(usual_rate), given_loss_(given_loss), tolerance_(tolerance) {}

  double rate_at(int rung) const { return usual_rate_ * std::pow(10, rung / 2.0); }
  void add(int rung, double loss) { losses_[rung] = loss; }

  // Absent once the least loss is known, and a rung on each side of the bound above it.
  std::optional<int> next() const {
    if (losses_.empty()) return 1;
    const auto [rung, loss] = best();
    const int lowest = losses_.begin()->first;
    if (std::isinf(loss) || loss > bound()) {
      return lowest - (std::isinf(loss) || loss > 10 * given_loss_ ? 2 : 1);
    }
    const int top = highest_tolerated();
    if (!losses_.contains(top + 1) && top < rung + kMostRungsAboveBest) return top + 1;
    const bool still_falls = rung == lowest && losses_.at(rung + 1) > kClearlyWorse * loss;
    return still_falls ? std::optional(lowest - 1) : std::nullopt;
  }

  // Where the loss meets the bound.
  double rate() const {
    if (std::isinf(best().second)) return usual_rate_;  // the data is to blame, as the run will say
    const int top = highest_tolerated();
    const double below = losses_.at(top);
    const auto above = losses_.find(top + 1);
    if (below > bound() || above == losses_.end() || above->second <= bound()) return rate_at(top);
    // The harm grows with the square of the rate, which is tenfold from rung to rung.
    return rate_at(top) * std::sqrt(1 + 9 * (bound() - below) / (above->second - below));
  }

 private:
  // A ruined model may lose little more than a poor one, so the bound alone is not enough.
  static constexpr int kMostRungsAboveBest = 2;
  static constexpr double kClearlyWorse = 1.05;

  std::pair<int, double> best() const {
    return *std::ranges::min_element(losses_, {}, [](const auto& each) { return each.second; });
  }

  double bound() const {
    const double least = std::min(given_loss_, best().second);
    return least + tolerance_ * std::abs(least);
  }

  int highest_tolerated() const {
    const int start = best().first;
    int top = start;
    while (top < start + kMostRungsAboveBest && losses_.contains(top + 1) &&
           losses_.at(top + 1) <= bound()) {
      ++top;
    }
    return top;
  }

  double usual_rate_;
  double given_loss_;
  double tolerance_;
  std::map<int, double> losses_;
};

// The whole schedule, in fewer steps.
TrainingOptions shortened(TrainingOptions options, int64_t iterations, int64_t steps) {
  const auto make_fraction = [&](double& length) {
    if (length >= 1) length = std::min(length / static_cast<double>(iterations), 0.999);
  };
  make_fraction(options.schedule.warmup);
  std::ranges::for_each(options.schedule.milestones, make_fraction);
  options.iterations = steps;
  options.log_every = divide_up(steps, int64_t{2});
  options.is_trial = true;
  return options;
}

double try_rate(const Pass& pass, const TrainingProblem& problem, const TrainingData& data,
                const TrainingOptions& options, const RateSearch& search) {
  std::map<std::string, Tensors> states;
  for (const auto& [name, node] : problem.nodes) states[name] = node->state();
  const TrainedModel trained = train(pass, problem, data, options, std::nullopt);
  for (const auto& [name, node] : problem.nodes) node->restore(states.at(name));
  const double loss = trained.log.failure.empty() ? search.loss_of(trained) : NAN;
  log_info(fmt::format("a trial of {} at a rate of {:.2g} ends with a loss of {:.4g}",
                       count_of(*options.iterations, "step"), options.schedule.learning_rate,
                       loss));
  return std::isfinite(loss) ? loss : HUGE_VAL;
}

// To one of ten values in a decade, which a user can write down.
double round_rate(double rate) {
  return std::stod(fmt::format("{:.1e}", std::pow(10, std::round(10 * std::log10(rate)) / 10)));
}

}  // namespace

RateChoice find_learning_rate(const Pass& pass, const TrainingProblem& problem,
                              const TrainingData& data, const TrainingOptions& options,
                              int64_t iterations, const RateSearch& search) {
  const double usual_rate = options.schedule.learning_rate;
  const double given_loss = search.given_loss.value_or(HUGE_VAL);
  if (given_loss <= 0) return {usual_rate};  // trials could show nothing

  RateChoice choice{.steps = std::clamp(iterations / kRunOverTrial,
                                        std::min(iterations, kShortestTrial), kLongestTrial)};
  const double length = static_cast<double>(iterations) / static_cast<double>(choice.steps);
  // From 0, where a trial is the run itself and so needs no correction, to 1.
  const double reach = std::min(1.0, std::log(length) / std::log(kRunOverTrial));
  RateLadder ladder(usual_rate, given_loss, reach * search.tolerance);
  TrainingOptions trial = shortened(options, iterations, choice.steps);
  for (auto rung = ladder.next(); rung && choice.trials.size() < kMostTrials;
       rung = ladder.next()) {
    trial.schedule.learning_rate = ladder.rate_at(*rung);
    const double loss = recall(pass.journal, fmt::format("the trial of rung {}", *rung),
                               [&] { return try_rate(pass, problem, data, trial, search); });
    ladder.add(*rung, loss);
    choice.trials.push_back({trial.schedule.learning_rate, loss});
  }
  choice.rate =
      round_rate(ladder.rate() * (search.rounds_weights ? std::pow(kFactorIfRounded, reach) : 1) *
                 std::pow(std::max(1.0, length / kRunOverTrial), kPowerOfLength));
  return choice;
}

}  // namespace wring
