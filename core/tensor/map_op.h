#pragma once

#include <cstdint>

namespace wring {

// Element-wise functions of up to four inputs (x, y, z, w) and the scalars alpha and beta.
// clang-format off
enum class MapOp : uint8_t {
  // No input.
  kFill,           // alpha
  kIota,           // the row-major index
  kRandomUniform,  // in [0, 1), from the seed and the row-major index

  // One input.
  kCopy,  // converts to the output's type
  kAbs, kNeg, kSign, kFloor, kCeil, kRound /* ties to even */, kSqrt, kReciprocal, kSquare,
  kExp, kLog, kErf, kSin, kCos, kTan, kAsin, kAcos, kAtan, kSinh, kCosh, kTanh,
  kAsinh, kAcosh, kAtanh, kRelu, kSigmoid, kSoftplus, kGelu, kGeluTanh, kHardSwish,
  kAffine,       // alpha * x + beta
  kClamp,        // min(max(x, alpha), beta)
  kLeakyRelu,    // x < 0 ? alpha * x : x
  kElu,          // x < 0 ? alpha * (exp(x) - 1) : x
  kHardSigmoid,  // clamp(alpha * x + beta, 0, 1)
  kSwish,        // x * sigmoid(alpha * x)
  kIsNan, kIsInf, kNot, kBitNot,

  // Two inputs.
  kAdd, kSub, kMul, kDiv /* integers truncate; by zero gives zero */, kPow, kMin, kMax,
  kMod /* sign of y */, kFmod /* sign of x */, kPRelu,
  kEqual, kLess, kLessEqual, kAnd, kOr, kXor, kBitAnd, kBitOr, kBitXor, kShiftLeft, kShiftRight,

  // Two inputs: the gradient y, times an activation's slope at its input x.
  kClampGrad,      // y if alpha < x < beta, or else 0; x may as well be the output
  kLeakyReluGrad, kGeluGrad, kGeluTanhGrad, kHardSwishGrad, kSwishGrad,
  kSigmoidGrad, kTanhGrad,  // x is the output

  // Three inputs.
  kSelect,        // x ? y : z
  kMultiplyAdd,   // x * y + z
  kQuantize,      // clamp(round(x / y) + z, alpha, beta), in x's type
  kDequantize,    // (x - z) * y
  kFakeQuantize,  // kQuantize, then kDequantize

  // Four inputs: those of kFakeQuantize, and the gradient w of its result. Rounding counts as the
  // identity, and x is inside the range unless the clamp changes its rounded value.
  kFakeQuantizeGrad,       // for x (straight through): w inside the range, or else 0
  kFakeQuantizeScaleGrad,  // for y (learned step size): w * (kQuantize - z - (inside ? x / y : 0))
};
// clang-format on
inline constexpr int kMapOpCount = static_cast<int>(MapOp::kFakeQuantizeScaleGrad) + 1;

struct MapScalars {
  double alpha = 0;
  double beta = 0;
  uint64_t seed = 0;
};

enum class ReduceOp : uint8_t { kSum, kProduct, kMin, kMax, kAbsMax, kArgMin, kArgMax };

constexpr bool gives_index(ReduceOp op) {
  return op == ReduceOp::kArgMin || op == ReduceOp::kArgMax;
}

enum class ScatterOp : uint8_t { kAssign, kAdd, kMultiply, kMin, kMax };

}  // namespace wring
