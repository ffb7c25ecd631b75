#pragma once

#include "search/controller.h"

namespace wring {

// A distribution over tokens: one LSTM layer, which reads the embedding of each token to choose the
// next, through a linear head for each position. At first it is a bell around the space's start.
// It is plain arithmetic on one thread, so that every rank draws the same tokens.
class LstmPolicy {
 public:
  LstmPolicy(const SearchSpace& space, Draws& draws);

  std::vector<double>& parameters() { return parameters_; }

  Tokens sample(Draws& draws) const;
  // Returns the log of the tokens' probability, and adds `weight` times its gradient to `gradient`.
  double add_gradient(const Tokens& tokens, double weight, std::vector<double>& gradient) const;

 private:
  using Vector = std::vector<double>;
  struct Position {
    int64_t range;
    size_t embeddings;  // where they begin among the parameters
    size_t head;        // a row for each token, and one that tilts them all up or down
    Vector offsets;     // of each token from the start, in the bell's deviations
  };
  struct State;

  State advance(size_t position, const State& before) const;
  std::vector<State> unroll(const std::function<int64_t(size_t, const Vector&)>& choose) const;
  Vector back_through_head(const Position& position, const State& state, double weight,
                           Vector& gradient) const;

  std::vector<Position> positions_;
  Vector parameters_;  // the gates' rows come first
};

}  // namespace wring
