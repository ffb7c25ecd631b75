#include "quant/pack/codebook_rounding.h"

#include <algorithm>
#include <limits>

#include "core/base/error.h"

// Leaves AVX-512, AVX2 and the baseline.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/pack/codebook_rounding.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace wring::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, 16> kFloats;
constexpr hn::RebindToSigned<decltype(kFloats)> kIntegers;
using Floats = hn::Vec<decltype(kFloats)>;
using Integers = hn::Vec<decltype(kIntegers)>;

constexpr size_t kLongestCodedGroup = 32;
constexpr size_t kSigns = Codebook::kSignsTogether;

HWY_INLINE Floats all(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats infinite() { return all(std::numeric_limits<float>::infinity()); }

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define WRING_FOR_RANGE(k, first, end) HWY_UNROLL(8) for (size_t k = first; k < end; ++k)

// What an entry of magnitudes m adds to the error, but for a constant: the sum over k of
// m[k] * (linear[k] + the sum over j >= k of square[k][j] * m[j]).
template <size_t kLength>
struct EntryCost {
  static constexpr size_t kHalf = kLength / 2;

  Floats linear[kLength];
  Floats square[kLength][kLength];

  template <size_t kFirst>
  HWY_INLINE Floats of_half(const float* entry) const {
    Floats cost = all(0);
    WRING_FOR_RANGE(k, kFirst, kFirst + kHalf) {
      Floats slope = linear[k];
      WRING_FOR_RANGE(j, k, kFirst + kHalf) slope = hn::MulAdd(square[k][j], all(entry[j]), slope);
      cost = hn::MulAdd(slope, all(entry[k]), cost);
    }
    return cost;
  }

  // Of all the entries; the first if no cost is a number.
  Integers cheapest(const HalvedCodebook& halved) const {
    const float* entries = halved.magnitudes.data();
    const int* first_half = halved.first_half.data();
    Floats of_first[HalvedCodebook::kMostHalves];
    for (size_t half = 0; half < halved.examples.size(); ++half) {
      of_first[half] = of_half<0>(entries + halved.examples[half] * kLength);
    }
    Floats least = infinite();
    Integers best = hn::Zero(kIntegers);
    Integers index = best;
    size_t entry = 0;
    for (const size_t end : halved.ends) {
      const float* shared = entries + entry * kLength;
      const Floats of_second = of_half<kHalf>(shared);
      Floats across[kHalf];
      WRING_FOR_RANGE(k, 0, kHalf) {
        across[k] = all(0);
        WRING_FOR_RANGE(j, kHalf, kLength) {
          across[k] = hn::MulAdd(square[k][j], all(shared[j]), across[k]);
        }
      }
      least = hn::Sub(least, of_second);
      for (; entry < end; ++entry, index = hn::Add(index, hn::Set(kIntegers, 1))) {
        Floats cost = of_first[first_half[entry]];
        WRING_FOR_RANGE(k, 0, kHalf) {
          cost = hn::MulAdd(across[k], all(entries[entry * kLength + k]), cost);
        }
        best = hn::IfThenElse(hn::RebindMask(kIntegers, hn::Lt(cost, least)), index, best);
        least = hn::Min(cost, least);
      }
      least = hn::Add(least, of_second);
    }
    return best;
  }
};

// Rounds one vector of lanes. Everything is in units of their scales.
template <size_t kLength>
class EntryRounder {
 public:
  EntryRounder(const GroupProblem& problem, const HalvedCodebook& halved)
      : problem_(problem), halved_(halved), count_(problem.targets.size()) {
    for (size_t first = 0; first < count_; first += kLength) {
      for (size_t k = first; k < first + kLength; ++k) {
        for (size_t j = 0; j < kLength; ++j) metric_[k][j] = metric(first, k, first + j);
      }
    }
  }

  void round(size_t lane, const Lanes& scales, const Lanes& bounds, Lanes* levels, Lanes& errors) {
    const Floats scale = hn::LoadU(kFloats, &scales[lane]);
    const Floats inverse = hn::IfThenZeroElse(hn::Eq(scale, all(0)), hn::Div(all(1), scale));
    for (size_t k = 0; k < count_; ++k) {
      targets_[k] = hn::Mul(hn::LoadU(kFloats, &problem_.targets[k][lane]), inverse);
    }
    const size_t span = halved_.codebook.span();
    Floats total = all(0);
    for (size_t end = count_; end > 0; end -= kLength) {
      const size_t first = end - kLength;
      const bool starts_span = end % span == 0;
      find_ideals(starts_span ? end - span : first, end);
      if (starts_span) choose_signs(end - span, end);
      total = hn::MulAdd(round_entry(first), hn::Mul(scale, scale), total);
      for (size_t k = first; k < end; ++k) hn::StoreU(levels_[k], kFloats, &levels[k][lane]);
      if (hn::AllTrue(kFloats, hn::Ge(total, hn::LoadU(kFloats, &bounds[lane])))) break;
    }
    hn::StoreU(total, kFloats, &errors[lane]);
  }

 private:
  float coupling(size_t k, size_t j) const {
    if (j == k) return 1;
    return problem_.coupling.empty() ? 0 : problem_.coupling[k * count_ + j];
  }

  // The error's curvature within the entry at `first`, since the columns before it will adapt.
  float metric(size_t first, size_t k, size_t j) const {
    float sum = 0;
    for (size_t row = first; row <= std::min(k, j); ++row) {
      sum += problem_.importance[row] * coupling(row, k) * coupling(row, j);
    }
    return sum;
  }

  // What the errors of the columns after it add to a column's miss.
  HWY_INLINE Floats pull(size_t k) const {
    Floats sum = all(0);
    for (size_t j = problem_.coupling.empty() ? k : count_ - 1; j > k; --j) {
      sum = hn::MulAdd(all(problem_.coupling[k * count_ + j]), errors_[j], sum);
    }
    return sum;
  }

  // Finds what some columns would best be if they were not rounded.
  void find_ideals(size_t first, size_t end) {
    for (size_t k = end; k-- > first;) {
      errors_[k] = hn::Neg(pull(k));
      ideals_[k] = hn::Sub(targets_[k], errors_[k]);
    }
  }

  void choose_signs(size_t first, size_t end) {
    for (size_t k = first; k < end; ++k) signs_[k] = hn::CopySign(all(1), ideals_[k]);
    if (halved_.codebook.has_even_signs()) make_signs_even(first);
  }

  // With the ideals and signs as they are. Returns what it adds to the error.
  Floats round_entry(size_t first) {
    EntryCost<kLength> cost;
    for (size_t k = 0; k < kLength; ++k) {
      const Floats sign = signs_[first + k];
      Floats slope = all(0);
      for (size_t j = 0; j < kLength; ++j) {
        const float weight = metric_[first + k][j];
        slope = hn::MulAdd(all(-2 * weight), ideals_[first + j], slope);
        cost.square[k][j] =
            hn::Mul(all(j == k ? weight : 2 * weight), hn::Mul(sign, signs_[first + j]));
      }
      cost.linear[k] = hn::Mul(sign, slope);
    }
    const Integers start = hn::Mul(cost.cheapest(halved_), hn::Set(kIntegers, kLength));
    Floats total = all(0);
    for (size_t k = first + kLength; k-- > first;) {
      const float* magnitudes = halved_.magnitudes.data() + (k - first);
      levels_[k] = hn::Mul(signs_[k], hn::GatherIndex(kFloats, magnitudes, start));
      errors_[k] = hn::Sub(targets_[k], levels_[k]);
      const Floats miss = hn::Add(errors_[k], pull(k));
      total = hn::MulAdd(hn::Mul(miss, all(problem_.importance[k])), miss, total);
    }
    return total;
  }

  // Roughly, what it costs to give a column the wrong sign.
  Floats cost_of_flip(size_t k) const {
    const std::vector<float>& magnitudes = halved_.codebook.magnitudes();
    const Floats wanted = hn::Abs(ideals_[k]);
    const Floats far = hn::Add(wanted, all(magnitudes.front()));
    Floats near = far;
    for (const float magnitude : magnitudes) {
      near = hn::Min(near, hn::AbsDiff(wanted, all(magnitude)));
    }
    return hn::Mul(hn::MulSub(far, far, hn::Mul(near, near)), all(metric_[k][k % kLength]));
  }

  // Where an odd number are negative, changes the sign that costs least.
  void make_signs_even(size_t first) {
    Floats product = all(1);
    Floats least = infinite();
    Floats cheapest = all(0);
    for (size_t k = 0; k < kSigns; ++k) {
      const Floats cost = cost_of_flip(first + k);
      cheapest = hn::IfThenElse(hn::Lt(cost, least), all(static_cast<float>(k)), cheapest);
      least = hn::Min(cost, least);
      product = hn::Mul(product, signs_[first + k]);
    }
    for (size_t k = 0; k < kSigns; ++k) {
      const auto is_cheapest = hn::Eq(cheapest, all(static_cast<float>(k)));
      signs_[first + k] = hn::Mul(signs_[first + k], hn::IfThenElse(is_cheapest, product, all(1)));
    }
  }

  Floats targets_[kLongestCodedGroup];
  Floats ideals_[kLongestCodedGroup];
  Floats signs_[kLongestCodedGroup];  // 1 or -1
  Floats levels_[kLongestCodedGroup];
  Floats errors_[kLongestCodedGroup];  // targets less levels
  float metric_[kLongestCodedGroup][kLength];
  const GroupProblem& problem_;
  const HalvedCodebook& halved_;
  size_t count_;
};

#undef WRING_FOR_RANGE

template <size_t kLength>
void round_vectors(const GroupProblem& problem, const HalvedCodebook& halved, const Lanes& scales,
                   const Lanes& bounds, Lanes* levels, Lanes& errors) {
  EntryRounder<kLength> rounder(problem, halved);
  for (size_t lane = 0; lane < kOutputsAtOnce; lane += hn::Lanes(kFloats)) {
    rounder.round(lane, scales, bounds, levels, errors);
  }
}

void round_entries(const GroupProblem& problem, const HalvedCodebook& halved, const Lanes& scales,
                   const Lanes& bounds, Lanes* levels, Lanes& errors) {
  if (problem.targets.size() > kLongestCodedGroup) throw Error("a codebook's group is too long");
  const auto round = halved.codebook.length() == 4 ? round_vectors<4> : round_vectors<8>;
  round(problem, halved, scales, bounds, levels, errors);
}

}  // namespace
}  // namespace wring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace wring {
namespace {

HWY_EXPORT(round_entries);

}  // namespace

HalvedCodebook::HalvedCodebook(const Codebook& codebook) : codebook(codebook) {
  const int half = codebook.length() / 2;
  const auto agree = [&](int entry, int other, int first) {
    const uint8_t* codes = codebook.codes_of(entry) + first;
    return std::equal(codes, codes + half, codebook.codes_of(other) + first);
  };
  for (int entry = 0; entry < codebook.size(); ++entry) {
    for (int k = 0; k < codebook.length(); ++k) {
      magnitudes.push_back(codebook.magnitudes()[codebook.codes_of(entry)[k] / 2]);
    }
    const auto like =
        std::ranges::find_if(examples, [&](int seen) { return agree(entry, seen, 0); });
    first_half.push_back(static_cast<int>(like - examples.begin()));
    if (like == examples.end()) examples.push_back(entry);
    if (entry + 1 == codebook.size() || !agree(entry, entry + 1, half)) ends.push_back(entry + 1);
  }
  if (examples.size() > kMostHalves) throw Error("a codebook has too many halves to search");
}

Lanes round_to_codebook(const GroupProblem& problem, const HalvedCodebook& halved,
                        const Lanes& scales, const Lanes& bounds, Lanes* levels) {
  Lanes errors{};
  HWY_DYNAMIC_DISPATCH(round_entries)(problem, halved, scales, bounds, levels, errors);
  return errors;
}

}  // namespace wring
#endif
