#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace wring {

// A sum that is the same in any order and grouping: each term goes into a wide fixed-point number,
// which holds any float32, or square of one, down to 2^-224. A term that is not finite, or is 2^288
// or more, makes the sum NaN.
class ExactSum {
 public:
  void add(double term);
  void merge(const ExactSum& other);
  double value() const;

  // Integers that merge by addition, for an all-reduce over up to 2^30 ranks.
  static constexpr size_t kWords = 18;
  std::span<int64_t, kWords> words();

  bool operator==(const ExactSum& other) const;

 private:
  void carry();

  // 32 bits a word, least significant first, with room for carries; the last counts bad terms.
  std::array<int64_t, kWords> words_{};
  int32_t terms_since_carry_ = 0;
};

}  // namespace wring
