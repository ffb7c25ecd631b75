#include "core/files/language/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace wring::language {
namespace {

// From 0 for a pair that keeps its frequency, to 1 for one that is slowed by the whole factor.
double yarn_ramp(const Rope& rope, int64_t pair) {
  const auto width = static_cast<double>(rope.width);
  const auto pair_making = [&](double turns) {
    const double wavelength = static_cast<double>(rope.trained_length) / turns;
    return width * std::log(wavelength / (2 * std::numbers::pi)) / (2 * std::log(rope.theta));
  };
  const double fast = pair_making(rope.fast_turns);
  const double slow = pair_making(rope.slow_turns);
  const double first = std::max(rope.rounds_ramp ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.rounds_ramp ? std::ceil(slow) : slow, width - 1);
  constexpr double kShortestRamp = 0.001;
  const double length = last == first ? kShortestRamp : last - first;
  return std::clamp((static_cast<double>(pair) - first) / length, 0.0, 1.0);
}

double divisor_of(const Rope& rope, int64_t pair, bool is_long) {
  switch (rope.scaling) {
    case Rope::Scaling::kLinear:
      return rope.factor;
    case Rope::Scaling::kYarn:
      return 1 / std::lerp(1.0, 1 / rope.factor, yarn_ramp(rope, pair));
    case Rope::Scaling::kDivided:
      return rope.divisors.at(pair);
    case Rope::Scaling::kLong:
      return (is_long ? rope.long_divisors : rope.divisors).at(pair);
    default:
      return 1;
  }
}

}  // namespace

std::vector<float> frequencies(const Rope& rope, bool is_long) {
  std::vector<float> all(rope.width / 2);
  for (int64_t pair = 0; pair < std::ssize(all); ++pair) {
    const double exponent = static_cast<double>(-2 * pair) / static_cast<double>(rope.width);
    all[pair] =
        static_cast<float>(std::pow(rope.theta, exponent) / divisor_of(rope, pair, is_long));
  }
  return all;
}

double yarn_amplitude(double factor, double strength) {
  return factor <= 1 ? 1 : 1 + 0.1 * strength * std::log(factor);
}

}  // namespace wring::language
