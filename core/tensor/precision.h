#pragma once

#include <cstdint>

#include "core/tensor/dtype.h"

namespace wring {

// Of the operands of products and convolutions. Their sums are float32 in either case.
enum class Precision : uint8_t { kFloat32, kBFloat16 };

inline DType operand_type(Precision precision) {
  return precision == Precision::kBFloat16 ? DType::kBFloat16 : DType::kFloat32;
}

// A product of float32 with fewer terms in each sum stays so. It would gain nothing, and such
// products turn positions into angles, for which eight bits are far too few.
inline constexpr int64_t kLeastRoundedDepth = 16;

// Sets the precision of the calling thread's float32 products and convolutions, and of those that
// their gradients take, while it lives. With kBFloat16, an operand of that type stands for a
// float32 one that is rounded already. A convolution that reads one channel for each output gains
// nothing, and stays float32.
class PrecisionScope {
 public:
  explicit PrecisionScope(Precision precision);
  ~PrecisionScope();
  PrecisionScope(const PrecisionScope&) = delete;
  PrecisionScope& operator=(const PrecisionScope&) = delete;

 private:
  Precision outer_;
};

// While it lives, the calling thread's float32 products keep all their bits, even on a GPU that was
// told to use TF32.
class WithoutTf32 {
 public:
  WithoutTf32();
  ~WithoutTf32();
  WithoutTf32(const WithoutTf32&) = delete;
  WithoutTf32& operator=(const WithoutTf32&) = delete;

  static bool is_active();
};

}  // namespace wring
