#include "core/stats/exact_sum.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace wring {
namespace {

constexpr int kWordBits = 32;
constexpr int kLowestExponent = -224;
constexpr size_t kSignWord = ExactSum::kWords - 2;  // takes the carries, and so holds the sign
constexpr size_t kBadTermsWord = ExactSum::kWords - 1;
constexpr double kLimit = 0x1p288;
constexpr int32_t kTermsBetweenCarries = 1 << 29;

}  // namespace

void ExactSum::add(double term) {
  if (!(std::abs(term) < kLimit)) {
    ++words_[kBadTermsWord];
    return;
  }
  if (term == 0) return;
  // Each step takes the leading bits off exactly, and a double spans at most three words.
  const int top = (std::ilogb(term) - kLowestExponent) / kWordBits;
  for (int word = top; word >= 0 && term != 0; --word) {
    const int exponent = kLowestExponent + word * kWordBits;
    const double digit = std::trunc(std::ldexp(term, -exponent));
    words_[word] += static_cast<int64_t>(digit);
    term -= std::ldexp(digit, exponent);
  }
  if (++terms_since_carry_ == kTermsBetweenCarries) carry();
}

void ExactSum::merge(const ExactSum& other) {
  carry();
  for (size_t i = 0; i < kWords; ++i) words_[i] += other.words_[i];
  carry();
}

double ExactSum::value() const {
  if (words_[kBadTermsWord] != 0) return std::numeric_limits<double>::quiet_NaN();
  ExactSum magnitude = *this;
  magnitude.carry();
  const bool negative = magnitude.words_[kSignWord] < 0;
  if (negative) {
    for (int64_t& word : magnitude.words_) word = -word;
    magnitude.carry();
  }
  double total = 0;
  for (size_t i = 0; i <= kSignWord; ++i) {
    total += std::ldexp(static_cast<double>(magnitude.words_[i]),
                        kLowestExponent + static_cast<int>(i) * kWordBits);
  }
  return negative ? -total : total;
}

std::span<int64_t, ExactSum::kWords> ExactSum::words() {
  carry();
  return words_;
}

bool ExactSum::operator==(const ExactSum& other) const {
  ExactSum left = *this;
  ExactSum right = other;
  return std::ranges::equal(left.words(), right.words());
}

// Leaves every word below the sign in [0, 2^32), which is each number's one such form.
void ExactSum::carry() {
  for (size_t i = 0; i < kSignWord; ++i) {
    const int64_t overflow = words_[i] >> kWordBits;
    words_[i] -= overflow * (int64_t{1} << kWordBits);
    words_[i + 1] += overflow;
  }
  terms_since_carry_ = 0;
}

}  // namespace wring
