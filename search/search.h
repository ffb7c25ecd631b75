#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

// Looks for the vector of integers with the highest reward. It knows nothing of models.
namespace wring {

using Tokens = std::vector<int64_t>;

struct SearchSpace {
  Tokens ranges;  // 0 <= tokens[i] < ranges[i], and neighbouring values mean similar things
  Tokens start;
  // Whether a candidate is within the limit; null if there is none. A higher token must never cost
  // less and should never be worse, and all zeros must fit. Candidates are moved to the limit: down
  // until they fit, then up while they do.
  std::function<bool(const Tokens&)> fits;
};

enum class ControllerKind : uint8_t { kAnnealing, kLstm, kRandom };
std::vector<std::string> controller_names();  // in that order

struct SearchOptions {
  ControllerKind controller = ControllerKind::kAnnealing;
  int64_t trials = 128;
  int64_t round = 8;  // candidates that are scored side by side
  // Of kAnnealing, at first, as a share of the mean change in reward that a move makes.
  double temperature = 0.3;
  double learning_rate = 0.1;  // of kLstm, for each candidate of a round, up to ten
  uint64_t seed = 0;
};

struct SearchTrial {
  Tokens tokens;
  double reward = 0;  // one that is not finite counts as the worst, or the best if it is +infinity
  int64_t round = 0;
};

using ScoreRound = std::function<std::vector<double>(const std::vector<Tokens>&)>;

// Every trial, in order. The first is the start, which must fit, and no two have the same tokens.
// There are fewer than asked for only if no new candidate could be found. The result depends on
// nothing but the arguments and the rewards.
std::vector<SearchTrial> run_search(const SearchSpace& space, const SearchOptions& options,
                                    const ScoreRound& score);

// The indices, ascending, of the points that no other point beats: as low in every coordinate, and
// lower in one.
std::vector<size_t> pareto_front(const std::vector<std::vector<double>>& points);

}  // namespace wring
