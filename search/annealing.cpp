// Simulated annealing, with a round of moves from each state.
#include <algorithm>
#include <cmath>
#include <utility>

#include "search/controller.h"

namespace wring {
namespace {

constexpr double kLastTemperature = 0.01;  // as a share of the first
constexpr int64_t kMovesAcrossARange = 4;  // at their longest

class Annealing : public Controller {
 public:
  Annealing(const SearchSpace& space, const SearchOptions& options)
      : space_(space), options_(options), current_(space.start) {}

  Tokens propose(Draws& draws) override {
    if (combined_) return *std::exchange(combined_, std::nullopt);
    Tokens tokens = current_;
    const size_t position = draws.below(tokens.size());
    const int64_t range = space_.ranges[position];
    const auto length =
        1 + static_cast<int64_t>(draws.below(std::max<int64_t>(range / kMovesAcrossARange, 1)));
    int64_t& token = tokens[position];
    token = std::clamp<int64_t>(token + (draws.below(2) == 0 ? length : -length), 0, range - 1);
    return move_to_limit(space_, std::move(tokens), draws, position);
  }

  void learn(const std::vector<Feedback>& round, Draws& draws) override {
    if (trials_ == 0) reward_ = round.front().reward;
    trials_ += static_cast<double>(round.size());
    for (const Feedback& move : round) total_change_ += std::abs(move.reward - reward_);
    combine_gains(round);

    const Feedback& best = *std::ranges::max_element(round, {}, &Feedback::reward);
    const double cooling =
        std::pow(kLastTemperature, trials_ / static_cast<double>(options_.trials));
    const double temperature = options_.temperature * cooling * total_change_ / trials_;
    if (best.reward - reward_ >= temperature * std::log1p(-draws.fraction())) {
      current_ = best.tokens;
      reward_ = best.reward;
    }
  }

 private:
  // Only one move of a round is taken. So that the others are not wasted, the next round begins
  // with all that helped at once.
  void combine_gains(const std::vector<Feedback>& round) {
    Tokens sum = current_;
    int gains = 0;
    for (const Feedback& move : round) {
      if (move.reward <= reward_) continue;
      ++gains;
      for (size_t i = 0; i < sum.size(); ++i) {
        sum[i] =
            std::clamp<int64_t>(sum[i] + move.tokens[i] - current_[i], 0, space_.ranges[i] - 1);
      }
    }
    if (gains > 1) combined_ = std::move(sum);
  }

  const SearchSpace& space_;
  SearchOptions options_;
  Tokens current_;
  double reward_ = 0;
  std::optional<Tokens> combined_;
  double trials_ = 0;
  double total_change_ = 0;
};

}  // namespace

std::unique_ptr<Controller> make_annealing(const SearchSpace& space, const SearchOptions& options) {
  return std::make_unique<Annealing>(space, options);
}

}  // namespace wring
