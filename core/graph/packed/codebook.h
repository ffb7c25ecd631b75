#pragma once

#include <bit>
#include <cstdint>
#include <string_view>
#include <vector>

namespace wring {

// The combinations of magnitudes that a few neighbouring weights may have. Signs are stored apart.
// A weight's code is twice the rank of its magnitude, plus 1 if it is negative.
class Codebook {
 public:
  // So many weights share a byte of signs.
  static constexpr int kSignsTogether = 8;

  enum class Signs : uint8_t {
    kFree,
    kEven,  // the last of a byte's is not stored: it makes the number of negatives even
  };

  // A combination's number has its ranks as digits, with the first weight's as the lowest. Bit n of
  // `members`, four to a hexadecimal digit and lowest first, says whether number n is an entry.
  // Entries count in the order of their numbers.
  Codebook(std::vector<float> magnitudes, int length, Signs signs, std::string_view members);

  const std::vector<float>& magnitudes() const { return magnitudes_; }  // ascending
  std::vector<float> levels() const;                                    // by code
  int length() const { return length_; }                                // of an entry, in weights
  int size() const { return static_cast<int>(codes_.size()) / length_; }
  bool has_even_signs() const { return signs_ == Signs::kEven; }
  // The weights whose codes must be chosen together.
  int span() const { return has_even_signs() ? kSignsTogether : length_; }
  double bits_per_weight() const;

  // The codes of an entry's weights, if all are positive.
  const uint8_t* codes_of(int entry) const { return codes_.data() + entry * length_; }

  // Bit k says whether weight k is negative.
  uint8_t all_signs(uint8_t stored) const {
    return has_even_signs() ? stored | std::popcount(stored) << 7U : stored;
  }

  // Between the codes of `count` weights and what is stored: the low and high bytes of their
  // entries, and their bytes of signs. split() throws Error if the codes cannot be stored.
  void join(int count, const uint8_t* low, const uint8_t* high, const uint8_t* signs,
            uint8_t* codes) const;
  void split(int count, const uint8_t* codes, uint8_t* low, uint8_t* high, uint8_t* signs) const;

 private:
  std::vector<float> magnitudes_;
  int length_;
  Signs signs_;
  std::vector<uint8_t> codes_;
  std::vector<int16_t> entries_;  // by number; -1 for a combination that is none
};

// ggml's, named after the types that have them.
const Codebook& iq2_xxs_codebook();
const Codebook& iq2_xs_codebook();
const Codebook& iq2_s_codebook();
const Codebook& iq3_xxs_codebook();
const Codebook& iq3_s_codebook();

}  // namespace wring
