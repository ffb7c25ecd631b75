#pragma once

#include <cstdint>
#include <vector>

namespace wring::language {

// Rotary positions. Value i of a head is paired with value i + width / 2, and the pair is turned by
// its position times a frequency: theta^(-2i / width), before any scaling.
struct Rope {
  enum class Scaling : uint8_t {
    kNone,
    kLinear,   // by `factor`
    kDynamic,  // theta grows with a sequence that is longer than `trained_length`
    kYarn,     // the slow pairs by `factor`
    kDivided,  // by `divisors`
    kLong,     // likewise, or by `long_divisors` in a sequence longer than `trained_length`
  };

  int64_t width = 0;  // the head's other values stay as they are
  double theta = 10000;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  int64_t trained_length = 0;
  double amplitude = 1;         // of the sines and cosines
  std::vector<float> divisors;  // one for each pair
  std::vector<float> long_divisors;

  // YaRN's ramp runs between the pairs that make so many turns in `trained_length`.
  double fast_turns = 32;
  double slow_turns = 1;
  bool rounds_ramp = true;
};

// Of each pair, in a sequence up to `trained_length`, or in a longer one under kLong.
std::vector<float> frequencies(const Rope& rope, bool is_long = false);

// What YaRN takes unless it is told otherwise.
double yarn_amplitude(double factor, double strength = 1);

}  // namespace wring::language
