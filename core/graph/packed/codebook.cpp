#include "core/graph/packed/codebook.h"

#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>

#include "core/base/error.h"

namespace wring {
namespace {

// Byte k of the result is bit k.
uint64_t bytes_of_bits(uint8_t bits) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  return ((bits * kOnes & 0x8040201008040201) + 0x7F * kOnes) >> 7U & kOnes;
}

}  // namespace

Codebook::Codebook(std::vector<float> magnitudes, int length, Signs signs, std::string_view members)
    : magnitudes_(std::move(magnitudes)),
      length_(length),
      signs_(signs),
      entries_(4 * members.size(), -1) {
  for (size_t number = 0; number < entries_.size(); ++number) {
    unsigned digit = 0;
    std::from_chars(members.data() + number / 4, members.data() + number / 4 + 1, digit, 16);
    if ((digit >> number % 4 & 1U) == 0) continue;
    entries_[number] = static_cast<int16_t>(size());
    size_t rest = number;
    for (int k = 0; k < length; ++k, rest /= magnitudes_.size()) {
      codes_.push_back(2 * (rest % magnitudes_.size()));
    }
  }
}

std::vector<float> Codebook::levels() const {
  std::vector<float> levels;
  for (const float magnitude : magnitudes_) levels.insert(levels.end(), {magnitude, -magnitude});
  return levels;
}

double Codebook::bits_per_weight() const {
  return std::log2(size()) / length_ + 1 - (has_even_signs() ? 1.0 / kSignsTogether : 0);
}

void Codebook::join(int count, const uint8_t* low, const uint8_t* high, const uint8_t* signs,
                    uint8_t* codes) const {
  // Copies of a constant size are inlined, and every entry is a whole number of these.
  constexpr int kPiece = 4;
  for (int first = 0; first < count; first += length_) {
    const uint8_t* own = codes_of(*high++ << 8U | *low++);
    for (int k = 0; k < length_; k += kPiece) std::memcpy(codes + first + k, own + k, kPiece);
  }
  for (int first = 0; first < count; first += kSignsTogether) {
    const uint8_t negatives = all_signs(*signs++);
    uint64_t together = 0;
    std::memcpy(&together, codes + first, sizeof(together));
    together |= bytes_of_bits(negatives);
    std::memcpy(codes + first, &together, sizeof(together));
  }
}

void Codebook::split(int count, const uint8_t* codes, uint8_t* low, uint8_t* high,
                     uint8_t* signs) const {
  for (int first = 0; first < count; first += length_) {
    size_t number = 0;
    for (int k = length_; k-- > 0;) number = number * magnitudes_.size() + codes[first + k] / 2;
    const int entry = number < entries_.size() ? entries_[number] : -1;
    if (entry < 0) throw Error("some weights' magnitudes are no entry of their codebook");
    *low++ = static_cast<uint8_t>(entry);
    *high++ = static_cast<uint8_t>(entry >> 8U);
  }
  for (int first = 0; first < count; first += kSignsTogether) {
    uint8_t negatives = 0;
    for (int k = 0; k < kSignsTogether; ++k) negatives |= codes[first + k] % 2 << k;
    if (has_even_signs() && std::popcount(negatives) % 2 != 0) {
      throw Error("an odd number of negative weights cannot be stored with their codebook");
    }
    *signs++ = negatives;
  }
}

}  // namespace wring
