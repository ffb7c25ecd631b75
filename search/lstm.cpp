// An LSTM policy, trained by REINFORCE with Adam.
#include <algorithm>
#include <cmath>

#include "search/policy.h"

namespace wring {
namespace {

// Advantages are measured against at least this many of the latest rewards.
constexpr size_t kFewestInBaseline = 8;
constexpr size_t kLargestStep = 10;  // in learning rates
// Short memories, since a search takes only a few dozen steps.
constexpr double kFirstDecay = 0.5;
constexpr double kSecondDecay = 0.99;
// Large, so that a parameter with little evidence moves little.
constexpr double kEpsilon = 0.05;

class LstmController : public Controller {
 public:
  LstmController(const SearchSpace& space, double learning_rate, Draws draws)
      : policy_(space, draws),
        learning_rate_(learning_rate),
        first_moments_(policy_.parameters().size()),
        second_moments_(first_moments_) {}

  Tokens propose(Draws& draws) override { return policy_.sample(draws); }

  void learn(const std::vector<Feedback>& round, Draws& /*draws*/) override {
    for (const Feedback& trial : round) rewards_.push_back(trial.reward);
    const size_t window = std::min(rewards_.size(), std::max(round.size(), kFewestInBaseline));
    rewards_.erase(rewards_.begin(), rewards_.end() - static_cast<int64_t>(window));
    std::vector<double> gradient(first_moments_.size());
    for (const Feedback& trial : round) {
      policy_.add_gradient(trial.proposed,
                           advantage(trial.reward) / static_cast<double>(round.size()), gradient);
    }
    ascend(gradient, learning_rate_ * static_cast<double>(std::min(round.size(), kLargestStep)));
  }

 private:
  // By rank, from -1 to 1, so that neither the rewards' unit nor one disaster matters.
  double advantage(double reward) const {
    double lead = 0;
    for (const double other : rewards_) lead += (reward > other ? 1 : 0) - (reward < other ? 1 : 0);
    return lead / static_cast<double>(rewards_.size());
  }

  void ascend(const std::vector<double>& gradient, double rate) {
    ++steps_;
    const double first_share = 1 - std::pow(kFirstDecay, steps_);
    const double second_share = 1 - std::pow(kSecondDecay, steps_);
    for (size_t i = 0; i < gradient.size(); ++i) {
      first_moments_[i] = std::lerp(gradient[i], first_moments_[i], kFirstDecay);
      second_moments_[i] = std::lerp(gradient[i] * gradient[i], second_moments_[i], kSecondDecay);
      policy_.parameters()[i] += rate * first_moments_[i] / first_share /
                                 (std::sqrt(second_moments_[i] / second_share) + kEpsilon);
    }
  }

  LstmPolicy policy_;
  double learning_rate_;
  std::vector<double> first_moments_;
  std::vector<double> second_moments_;
  std::vector<double> rewards_;
  int steps_ = 0;
};

}  // namespace

std::unique_ptr<Controller> make_lstm(const SearchSpace& space, const SearchOptions& options) {
  return std::make_unique<LstmController>(space, options.learning_rate,
                                          Draws(random_bits(options.seed, 0)));
}

}  // namespace wring
