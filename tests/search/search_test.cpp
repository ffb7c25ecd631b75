#include "search/search.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <set>

#include "search/policy.h"

namespace wring {
namespace {

using enum ControllerKind;

// Shaped as pruning is: each position has a price, and loses more the lower its token. Dynamic
// programming gives the least loss within the budget.
class Knapsack {
 public:
  static constexpr int64_t kRange = 10;
  static constexpr size_t kPositions = 20;

  explicit Knapsack(uint64_t seed) {
    Draws draws(seed + 1000);
    for (size_t position = 0; position < kPositions; ++position) {
      prices_.push_back(1 + static_cast<int64_t>(draws.below(9)));
      harms_.push_back(std::exp(4 * draws.fraction()));
    }
    space.fits = [this](const Tokens& tokens) { return cost(tokens) <= cost(space.start); };
  }

  double loss(const Tokens& tokens) const {
    double total = 0;
    for (size_t i = 0; i < kPositions; ++i) total += loss_at(i, tokens[i]);
    return total;
  }

  double least_loss() const {
    std::vector<double> within(cost(space.start) + 1);
    for (size_t i = 0; i < kPositions; ++i) {
      for (int64_t budget = std::ssize(within) - 1; budget >= 0; --budget) {
        double least = INFINITY;
        for (int64_t token = 0; token < kRange && token * prices_[i] <= budget; ++token) {
          least = std::min(least, within[budget - token * prices_[i]] + loss_at(i, token));
        }
        within[budget] = least;
      }
    }
    return within.back();
  }

  std::vector<SearchTrial> search(const SearchOptions& options) const {
    return run_search(space, options, [&](const std::vector<Tokens>& round) {
      EXPECT_LE(std::ssize(round), options.round);
      std::vector<double> rewards;
      rewards.reserve(round.size());
      for (const Tokens& tokens : round) rewards.push_back(-loss(tokens));
      return rewards;
    });
  }

  // How much of the way from the start to the optimum is left after a search.
  double gap(const SearchOptions& options) const {
    const double best = -std::ranges::max(search(options), {}, &SearchTrial::reward).reward;
    return (best - least_loss()) / (loss(space.start) - least_loss());
  }

  SearchSpace space{Tokens(kPositions, kRange), Tokens(kPositions, 4)};

 private:
  int64_t cost(const Tokens& tokens) const {
    return std::inner_product(tokens.begin(), tokens.end(), prices_.begin(), int64_t{0});
  }
  double loss_at(size_t position, int64_t token) const {
    return harms_[position] * std::pow(1 - static_cast<double>(token + 1) / kRange, 2);
  }

  Tokens prices_;
  std::vector<double> harms_;
};

std::vector<Tokens> tokens_of(const std::vector<SearchTrial>& trials) {
  std::vector<Tokens> all(trials.size());
  std::ranges::transform(trials, all.begin(), &SearchTrial::tokens);
  return all;
}

TEST(Search, EachControllerBeatsRandomSearchOnAKnownOptimum) {
  for (uint64_t seed = 0; seed < 5; ++seed) {
    const Knapsack problem(seed);
    const double annealing = problem.gap({.controller = kAnnealing, .seed = seed});
    const double lstm = problem.gap({.controller = kLstm, .seed = seed});
    const double untrained = problem.gap({.controller = kLstm, .learning_rate = 0, .seed = seed});
    const double random = problem.gap({.controller = kRandom, .seed = seed});
    std::printf("gap left: annealing %.3f, lstm %.3f, untrained lstm %.3f, random %.3f\n",
                annealing, lstm, untrained, random);
    EXPECT_GE(std::min(annealing, lstm), -1e-9);
    EXPECT_LT(annealing, random / 2);
    EXPECT_LT(lstm, random / 2);
    EXPECT_LT(lstm, untrained);
  }
}

class EachController : public testing::TestWithParam<ControllerKind> {};
INSTANTIATE_TEST_SUITE_P(Search, EachController, testing::Values(kAnnealing, kLstm, kRandom));

TEST_P(EachController, TrialsAreSeededNewAndWithinTheLimit) {
  const Knapsack problem(7);
  SearchOptions options{.controller = GetParam(), .trials = 30, .round = 4};
  const std::vector<Tokens> all = tokens_of(problem.search(options));
  EXPECT_EQ(std::set(all.begin(), all.end()).size(), 30);
  EXPECT_EQ(all.front(), problem.space.start);
  EXPECT_TRUE(std::ranges::all_of(all, problem.space.fits));
  EXPECT_EQ(tokens_of(problem.search(options)), all);
  options.seed = 1;
  EXPECT_NE(tokens_of(problem.search(options)), all);
}

TEST_P(EachController, ASmallSpaceIsUsedUpEvenIfRewardsAreNotFinite) {
  const auto score = [](const std::vector<Tokens>& round) {
    const std::vector<double> rewards{NAN, -INFINITY, 1, INFINITY};
    return std::vector<double>{rewards[round.front()[0]]};
  };
  const auto trials =
      run_search({{4, 1, 3}, {0, 0, 0}}, {.controller = GetParam(), .round = 1}, score);
  EXPECT_EQ(trials.size(), 12);
}

TEST(Search, ThePolicysGradientAgreesWithFiniteDifferences) {
  Draws draws(3);
  LstmPolicy policy({{3, 5, 2, 4}, {1, 0, 1, 2}}, draws);
  std::vector<double>& parameters = policy.parameters();
  for (double& parameter : parameters) parameter += 2 * draws.fraction() - 1;
  const Tokens tokens{2, 1, 0, 3};
  std::vector<double> gradient(parameters.size());
  std::vector<double> ignored(parameters.size());
  policy.add_gradient(tokens, 2, gradient);
  for (size_t i = 0; i < parameters.size(); i += 23) {
    constexpr double kStep = 1e-5;
    parameters[i] += kStep;
    const double above = policy.add_gradient(tokens, 0, ignored);
    parameters[i] -= 2 * kStep;
    const double below = policy.add_gradient(tokens, 0, ignored);
    parameters[i] += kStep;
    EXPECT_NEAR(gradient[i], (above - below) / kStep, 1e-8) << i;
  }
}

TEST(Search, TheFrontHoldsWhatNothingBeats) {
  EXPECT_THAT(pareto_front({{1, 5}, {2, 5}, {3, 1}, {2, 2}, {3, 3}, {2, 2}}),
              testing::ElementsAre(0, 2, 3, 5));
}

}  // namespace
}  // namespace wring
