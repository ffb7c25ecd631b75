#pragma once

#include <memory>
#include <optional>

#include "core/base/random.h"
#include "search/search.h"

namespace wring {

// A stream of random numbers, whose whole state is a count.
class Draws {
 public:
  explicit Draws(uint64_t seed) : seed_(seed) {}

  size_t below(size_t limit) { return next() % limit; }
  double fraction() { return static_cast<double>(next() >> 11U) * 0x1p-53; }  // in [0, 1)

 private:
  uint64_t next() { return random_bits(seed_, count_++); }

  uint64_t seed_;
  uint64_t count_ = 0;
};

struct Feedback {
  Tokens proposed;
  Tokens tokens;  // as they were scored, once moved to the limit
  double reward;  // finite
};

// Its state follows from the seed and the rewards, so a search can be resumed by replaying them.
class Controller {
 public:
  virtual ~Controller() = default;

  // Not every proposal is scored: one that is not new is asked for again.
  virtual Tokens propose(Draws& draws) = 0;
  // After each round. The first round's first candidate is the start.
  virtual void learn(const std::vector<Feedback>& round, Draws& draws) = 0;
};

// `space` must outlive the controller.
std::unique_ptr<Controller> make_annealing(const SearchSpace& space, const SearchOptions& options);
std::unique_ptr<Controller> make_lstm(const SearchSpace& space, const SearchOptions& options);

// Lowers random tokens until the candidate fits, then raises random ones while it does. The token
// at `pinned` moves only if no other can.
Tokens move_to_limit(const SearchSpace& space, Tokens tokens, Draws& draws,
                     std::optional<size_t> pinned = {});

}  // namespace wring
