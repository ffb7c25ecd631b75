#pragma once

#include <cstdint>

#include "core/tensor/tensor.h"

// Before a short loop whose values must stay in registers.
#if defined(__CUDA_ARCH__)
#define WRING_UNROLLED _Pragma("unroll")
#elif defined(__CUDACC__)
#define WRING_UNROLLED
#else
#define WRING_UNROLLED _Pragma("GCC unroll 4")
#endif

// Rounding some columns of a matrix to grids that are searched for, with error feedback. This is
// the innermost work of packing, which each device does in its own way.
//
// A weight becomes `scale * level + offset`, where a group of neighbouring columns shares the scale
// and the offset. The error of an output is the sum over the columns k of (pivots[k] * miss[k])^2,
// where miss[k] is the column's own error, plus owed[k] / pivots[k], plus the sum over j > k of
// coupling[k, j] times column j's error.
namespace wring {

enum class FactorType : uint8_t {
  kFloat16,
  kPowerOfTwo,
  // A graph holds any float32, but only values that both float16 and bfloat16 hold are storable.
  kEitherHalf,
};

inline constexpr int kOutputsAtOnce = 32;
inline constexpr int kLongestGroup = 128;
inline constexpr int kLongestBlock = 256;

// Which grids can be stored. BlockScheme explains the terms.
struct GridRules {
  int group;  // a multiple of 4
  int block;
  FactorType factor_type;
  float least_multiple;
  float greatest_multiple;
  float offset_sign;
  bool has_multiples;
  bool has_float_multiples;
  bool has_zero_points;
  bool is_shared;
  int reaches;   // scales that are tried for each end of the levels
  int rungs;     // the number of levels
  bool is_even;  // they are consecutive integers
};

// Row-major, on one device, and float32 but for `rungs`. The outputs are a multiple of
// kOutputsAtOnce, and the columns of the block.
struct Strip {
  Tensor levels;   // [2, rungs]: ascending; and the border between each and the one before
  Tensor weights;  // [columns, outputs]
  Tensor shared;   // [blocks, outputs]: the factors, if the rules share them
  // Undefined if the columns are independent, and alike.
  Tensor pivots;    // [columns]
  Tensor coupling;  // [columns, columns]
  Tensor owed;      // as the weights; it is spoilt
  // These are filled in.
  Tensor errors;  // the weights less what they became
  Tensor rungs;   // uint8, as the weights: each one's place among the levels
  Tensor grids;   // [kGridParts, groups, outputs]
};

// What is kept of a group's grid. Without multiples, the factors are the scale and the offset.
enum GridPart : uint8_t { kScalePart, kOffsetPart, kFactorPart, kOffsetFactorPart, kGridParts };

// The same, as a kernel sees it.
struct StripJob {
  // `locate` gives the address of a defined tensor.
  template <typename Locate>
  static StripJob of(const GridRules& rules, const Strip& strip, const Locate& locate) {
    const auto floats = [&](const Tensor& x) {
      return x.defined() ? static_cast<float*>(locate(x)) : nullptr;
    };
    return {.rules = rules,
            .columns = static_cast<int>(strip.weights.dim(0)),
            .outputs = strip.weights.dim(1),
            .levels = floats(strip.levels),
            .weights = floats(strip.weights),
            .shared = floats(strip.shared),
            .pivots = floats(strip.pivots),
            .coupling = floats(strip.coupling),
            .owed = floats(strip.owed),
            .errors = floats(strip.errors),
            .rungs = static_cast<uint8_t*>(locate(strip.rungs)),
            .grids = floats(strip.grids)};
  }

  GridRules rules;
  int columns;
  int64_t outputs;
  const float* levels;
  const float* weights;
  const float* shared;
  const float* pivots;
  const float* coupling;
  float* owed;
  float* errors;
  uint8_t* rungs;
  float* grids;
};

// On the device that holds the strip.
void round_strip(const GridRules& rules, const Strip& strip);

}  // namespace wring
