#include "search/policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace wring {
namespace {

using Vector = std::vector<double>;

constexpr size_t kHidden = 32;
constexpr size_t kGates = 4 * kHidden;  // input, forget, output and candidate
constexpr double kDeviationsInARange = 8;
// Adam moves every parameter about equally far, so a row's many weights would drown its bias.
constexpr double kWeightScale = 0.1;

// Each row has a weight for each input, and then a bias.
Vector apply_rows(const double* rows, size_t count, const Vector& input) {
  Vector output(count);
  for (double& value : output) {
    value = kWeightScale * std::inner_product(input.begin(), input.end(), rows, 0.0) +
            rows[input.size()];
    rows += input.size() + 1;
  }
  return output;
}

// Returns the slopes of the input.
Vector back_through_rows(const double* rows, const Vector& input, const Vector& slopes,
                         double* gradient) {
  Vector of_input(input.size());
  for (const double slope : slopes) {
    for (size_t i = 0; i < input.size(); ++i) {
      gradient[i] += kWeightScale * slope * input[i];
      of_input[i] += kWeightScale * slope * rows[i];
    }
    gradient[input.size()] += slope;
    rows += input.size() + 1;
    gradient += input.size() + 1;
  }
  return of_input;
}

Vector softmax(Vector logits) {
  const double highest = std::ranges::max(logits);
  for (double& value : logits) value = std::exp(value - highest);
  const double total = std::accumulate(logits.begin(), logits.end(), 0.0);
  for (double& value : logits) value /= total;
  return logits;
}

}  // namespace

struct LstmPolicy::State {
  Vector input;  // the last hidden state, then the last token's embedding
  Vector gates;
  Vector cell = Vector(kHidden);
  Vector hidden = Vector(kHidden);
  Vector probabilities;
  int64_t token = 0;
};

LstmPolicy::LstmPolicy(const SearchSpace& space, Draws& draws) {
  const auto add_random = [&](size_t count) {
    for (size_t i = 0; i < count; ++i) parameters_.push_back(2 * draws.fraction() - 1);
  };
  add_random(kGates * (2 * kHidden + 1));
  for (size_t index = 0; index < space.ranges.size(); ++index) {
    const int64_t range = space.ranges[index];
    Position position{range, parameters_.size(), parameters_.size() + range * kHidden};
    add_random(range * kHidden);
    parameters_.resize(parameters_.size() + (range + 1) * (kHidden + 1));
    const double deviation = std::max(static_cast<double>(range) / kDeviationsInARange, 0.6);
    for (int64_t token = 0; token < range; ++token) {
      position.offsets.push_back(static_cast<double>(token - space.start[index]) / deviation);
    }
    positions_.push_back(std::move(position));
  }
}

LstmPolicy::State LstmPolicy::advance(size_t position, const State& before) const {
  State state{before.hidden};
  state.input.resize(2 * kHidden);
  if (position > 0) {
    std::copy_n(&parameters_[positions_[position - 1].embeddings + before.token * kHidden], kHidden,
                &state.input[kHidden]);
  }
  Vector& gates = state.gates = apply_rows(parameters_.data(), kGates, state.input);
  for (size_t i = 0; i < kGates; ++i) {
    gates[i] = i < 3 * kHidden ? 1 / (1 + std::exp(-gates[i])) : std::tanh(gates[i]);
  }
  for (size_t i = 0; i < kHidden; ++i) {
    state.cell[i] = gates[kHidden + i] * before.cell[i] + gates[i] * gates[3 * kHidden + i];
    state.hidden[i] = gates[2 * kHidden + i] * std::tanh(state.cell[i]);
  }

  const Position& own = positions_[position];
  Vector logits = apply_rows(&parameters_[own.head], own.range + 1, state.hidden);
  const double tilt = logits.back();
  logits.pop_back();
  for (size_t token = 0; token < logits.size(); ++token) {
    logits[token] += own.offsets[token] * (tilt - own.offsets[token] / 2);
  }
  state.probabilities = softmax(std::move(logits));
  return state;
}

// The state before the first position, and then each position's.
std::vector<LstmPolicy::State> LstmPolicy::unroll(
    const std::function<int64_t(size_t, const Vector&)>& choose) const {
  std::vector<State> states(1);
  for (size_t position = 0; position < positions_.size(); ++position) {
    states.push_back(advance(position, states.back()));
    states.back().token = choose(position, states.back().probabilities);
  }
  return states;
}

Tokens LstmPolicy::sample(Draws& draws) const {
  Tokens tokens;
  unroll([&](size_t /*position*/, const Vector& probabilities) {
    int64_t token = 0;
    for (double left = draws.fraction(); token + 1 < std::ssize(probabilities); ++token) {
      left -= probabilities[token];
      if (left < 0) break;
    }
    return tokens.emplace_back(token);
  });
  return tokens;
}

// Returns the slopes of the hidden state.
Vector LstmPolicy::back_through_head(const Position& position, const State& state, double weight,
                                     Vector& gradient) const {
  Vector slopes(position.range + 1);
  for (int64_t token = 0; token < position.range; ++token) {
    slopes[token] = weight * ((token == state.token ? 1 : 0) - state.probabilities[token]);
    slopes.back() += slopes[token] * position.offsets[token];
  }
  return back_through_rows(&parameters_[position.head], state.hidden, slopes,
                           &gradient[position.head]);
}

double LstmPolicy::add_gradient(const Tokens& tokens, double weight, Vector& gradient) const {
  const std::vector<State> states =
      unroll([&](size_t position, const Vector& /*probabilities*/) { return tokens[position]; });
  double log_probability = 0;
  Vector of_next_input(2 * kHidden);
  Vector of_cell(kHidden);
  for (size_t position = positions_.size(); position-- > 0;) {
    const State& state = states[position + 1];
    log_probability += std::log(state.probabilities[state.token]);
    const Vector from_head = back_through_head(positions_[position], state, weight, gradient);
    double* const of_embedding = &gradient[positions_[position].embeddings + state.token * kHidden];
    const Vector& gates = state.gates;
    Vector of_gates(kGates);
    for (size_t i = 0; i < kHidden; ++i) {
      of_embedding[i] += of_next_input[kHidden + i];
      const double of_hidden = from_head[i] + of_next_input[i];
      const double squashed = std::tanh(state.cell[i]);
      of_cell[i] += of_hidden * gates[2 * kHidden + i] * (1 - squashed * squashed);
      of_gates[i] = of_cell[i] * gates[3 * kHidden + i];
      of_gates[kHidden + i] = of_cell[i] * states[position].cell[i];
      of_gates[2 * kHidden + i] = of_hidden * squashed;
      of_gates[3 * kHidden + i] = of_cell[i] * gates[i];
      of_cell[i] *= gates[kHidden + i];
    }
    for (size_t i = 0; i < kGates; ++i) {
      of_gates[i] *= i < 3 * kHidden ? gates[i] * (1 - gates[i]) : 1 - gates[i] * gates[i];
    }
    of_next_input = back_through_rows(parameters_.data(), state.input, of_gates, gradient.data());
  }
  return log_probability;
}

}  // namespace wring
