#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "prune/disjoint_sets.h"

// The sizes of axes, and the integers that a graph computes from them, without running it.
namespace wring {

// Numbers a list of labels, one for each index of an axis that a cut may shorten.
using Lane = int32_t;
constexpr Lane kNoLane = -1;

// In the uncut model, `factor` times some dynamic sizes.
struct Size {
  int64_t factor = 1;
  std::vector<int32_t> symbols;
  std::vector<Lane> lanes;    // a cut multiplies it by the fraction that stays of each of these,
  bool is_irregular = false;  // or, if this is set, changes it in some other way

  bool is_fixed() const { return symbols.empty(); }
  bool is(int64_t value) const { return is_fixed() && factor == value; }
  // The same value, whatever is cut; or following just `lane`, if that is one.
  Size following(Lane lane = kNoLane) const;
};
using Sizes = std::vector<Size>;

// Its factor is 0 if it would overflow.
Size operator*(Size a, const Size& b);

// The dynamic sizes of one model, and which of them are equal.
class Symbols {
 public:
  Size unknown() { return {1, {equal_.add()}}; }
  Size named(const std::string& name);

  // Notes that they are equal, if each is a bare symbol.
  void equate(const Size& a, const Size& b);
  bool are_equal(const Size& a, const Size& b);
  // Absent unless both are positive and `b` always divides `a`. The result follows no lane.
  std::optional<Size> divide(const Size& a, const Size& b);

 private:
  DisjointSets equal_;
  std::unordered_map<std::string, Size> named_;
};

}  // namespace wring
