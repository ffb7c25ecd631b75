#include "search/search.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "search/controller.h"

namespace wring {
namespace {

constexpr int kMostAttempts = 300;
constexpr int kAttemptsForEachRedraw = 10;

void redraw(const SearchSpace& space, size_t position, Tokens& tokens, Draws& draws) {
  tokens[position] = static_cast<int64_t>(draws.below(space.ranges[position]));
}

class RandomController : public Controller {
 public:
  explicit RandomController(const SearchSpace& space) : space_(space) {}

  Tokens propose(Draws& draws) override {
    Tokens tokens(space_.ranges.size());
    for (size_t position = 0; position < tokens.size(); ++position) {
      redraw(space_, position, tokens, draws);
    }
    return tokens;
  }
  void learn(const std::vector<Feedback>& /*round*/, Draws& /*draws*/) override {}

 private:
  const SearchSpace& space_;
};

std::unique_ptr<Controller> make_controller(const SearchSpace& space,
                                            const SearchOptions& options) {
  if (options.controller == ControllerKind::kAnnealing) return make_annealing(space, options);
  if (options.controller == ControllerKind::kLstm) return make_lstm(space, options);
  return std::make_unique<RandomController>(space);
}

// The longer a controller repeats itself, the more of its tokens are drawn at random.
std::optional<Feedback> propose_new(const SearchSpace& space, Controller& controller,
                                    std::set<Tokens>& seen, Draws& draws) {
  for (int attempt = 0; attempt < kMostAttempts && !space.ranges.empty(); ++attempt) {
    Tokens proposed = controller.propose(draws);
    for (int count = attempt / kAttemptsForEachRedraw; count > 0; --count) {
      redraw(space, draws.below(proposed.size()), proposed, draws);
    }
    Tokens tokens = move_to_limit(space, proposed, draws);
    if (seen.insert(tokens).second) return Feedback{std::move(proposed), std::move(tokens)};
  }
  return std::nullopt;
}

// Rewards that are not finite take the extremes of the others, so that controllers can do sums.
std::vector<double> made_finite(std::vector<double> rewards,
                                const std::vector<SearchTrial>& trials) {
  std::vector<double> finite;
  for (const SearchTrial& trial : trials) {
    if (std::isfinite(trial.reward)) finite.push_back(trial.reward);
  }
  if (finite.empty()) finite = {0};
  const auto [lowest, highest] = std::ranges::minmax(finite);
  for (double& reward : rewards) {
    reward = std::isnan(reward) ? lowest : std::clamp(reward, lowest, highest);
  }
  return rewards;
}

// The positions but `pinned` that can move by `step`.
std::vector<size_t> movable(const SearchSpace& space, const Tokens& tokens, int64_t step,
                            std::optional<size_t> pinned) {
  std::vector<size_t> positions;
  for (size_t position = 0; position < tokens.size(); ++position) {
    const int64_t moved = tokens[position] + step;
    if (position != pinned && moved >= 0 && moved < space.ranges[position]) {
      positions.push_back(position);
    }
  }
  return positions;
}

}  // namespace

std::vector<std::string> controller_names() { return {"annealing", "lstm", "random"}; }

Tokens move_to_limit(const SearchSpace& space, Tokens tokens, Draws& draws,
                     std::optional<size_t> pinned) {
  if (!space.fits) return tokens;
  while (!space.fits(tokens)) {
    std::vector<size_t> open = movable(space, tokens, -1, pinned);
    if (open.empty()) open = movable(space, tokens, -1, std::nullopt);
    --tokens[open.at(draws.below(std::max<size_t>(open.size(), 1)))];
  }
  for (std::vector<size_t> open = movable(space, tokens, 1, pinned); !open.empty();) {
    std::swap(open[draws.below(open.size())], open.back());
    int64_t& token = tokens[open.back()];
    ++token;
    const bool fits = space.fits(tokens);
    if (!fits) --token;
    if (!fits || token + 1 == space.ranges[open.back()]) open.pop_back();
  }
  return tokens;
}

std::vector<SearchTrial> run_search(const SearchSpace& space, const SearchOptions& options,
                                    const ScoreRound& score) {
  const std::unique_ptr<Controller> controller = make_controller(space, options);
  Draws draws(options.seed);
  std::set<Tokens> seen{space.start};
  std::vector<SearchTrial> trials;
  std::vector<Feedback> round{{space.start, space.start}};
  for (int64_t number = 0;; ++number, round.clear()) {
    while (std::ssize(round) < std::min(options.round, options.trials - std::ssize(trials))) {
      std::optional<Feedback> candidate = propose_new(space, *controller, seen, draws);
      if (!candidate) break;
      round.push_back(*std::move(candidate));
    }
    if (round.empty()) return trials;

    std::vector<Tokens> candidates(round.size());
    std::ranges::transform(round, candidates.begin(), &Feedback::tokens);
    const std::vector<double> rewards = score(candidates);
    for (size_t i = 0; i < round.size(); ++i) trials.push_back({candidates[i], rewards[i], number});
    const std::vector<double> finite = made_finite(rewards, trials);
    for (size_t i = 0; i < round.size(); ++i) round[i].reward = finite[i];
    controller->learn(round, draws);
  }
}

std::vector<size_t> pareto_front(const std::vector<std::vector<double>>& points) {
  std::vector<size_t> front;
  for (size_t index = 0; index < points.size(); ++index) {
    const auto beats_it = [&](const std::vector<double>& other) {
      return other != points[index] && std::ranges::equal(other, points[index], std::less_equal());
    };
    if (std::ranges::none_of(points, beats_it)) front.push_back(index);
  }
  return front;
}

}  // namespace wring
