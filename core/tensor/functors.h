#pragma once

#include <utility>

#include "core/base/random.h"
#include "core/tensor/convert.h"
#include "core/tensor/map_op.h"

// What each MapOp, ReduceOp and ScatterOp does to single elements. Devices add only the loops.
namespace wring::scalar {

inline constexpr int kMostInputs = 4;

template <typename T>
struct Arguments {
  T x, y, z, w;
  T alpha, beta;
  uint64_t seed;
  int64_t index;
};

// The types that a function computes in. Logic holds bool in uint8_t. Functions that only move
// elements (kCopy, kSelect) mix types, so each device has loops of its own for them.
enum class Domain : uint8_t { kFloats, kIntegers, kNumbers, kLogic, kMoves };

template <typename T>
constexpr bool contains(Domain domain) {
  if (std::is_same_v<T, uint8_t>) return domain == Domain::kLogic;
  return domain == Domain::kNumbers ||
         domain == (kIsFloat<T> ? Domain::kFloats : Domain::kIntegers);
}

template <MapOp op>
struct MapFunction;

#define WRING_MAP_FUNCTION(op, inputs, domain, ...)                                   \
  template <>                                                                         \
  struct MapFunction<MapOp::op> {                                                     \
    static constexpr int kInputs = inputs;                                            \
    static constexpr Domain kDomain = Domain::domain;                                 \
    template <typename T>                                                             \
    WRING_HOST_DEVICE static auto apply(const Arguments<T>& arguments) {              \
      [[maybe_unused]] const auto [x, y, z, w, alpha, beta, seed, index] = arguments; \
      return __VA_ARGS__;                                                             \
    }                                                                                 \
  }

WRING_MAP_FUNCTION(kFill, 0, kNumbers, alpha);
WRING_MAP_FUNCTION(kIota, 0, kIntegers, static_cast<T>(index));
WRING_MAP_FUNCTION(kRandomUniform, 0, kFloats, unit_interval<T>(random_bits(seed, index)));

WRING_MAP_FUNCTION(kCopy, 1, kMoves, x);
WRING_MAP_FUNCTION(kAbs, 1, kNumbers, abs(x));
WRING_MAP_FUNCTION(kNeg, 1, kNumbers, negate(x));
WRING_MAP_FUNCTION(kSign, 1, kNumbers, sign(x));
WRING_MAP_FUNCTION(kFloor, 1, kFloats, std::floor(x));
WRING_MAP_FUNCTION(kCeil, 1, kFloats, std::ceil(x));
WRING_MAP_FUNCTION(kRound, 1, kFloats, std::nearbyint(x));
WRING_MAP_FUNCTION(kSqrt, 1, kFloats, std::sqrt(x));
WRING_MAP_FUNCTION(kReciprocal, 1, kFloats, 1 / x);
WRING_MAP_FUNCTION(kSquare, 1, kNumbers, multiply(x, x));
WRING_MAP_FUNCTION(kExp, 1, kFloats, exp(x));
WRING_MAP_FUNCTION(kLog, 1, kFloats, log(x));
WRING_MAP_FUNCTION(kErf, 1, kFloats, erf(x));
WRING_MAP_FUNCTION(kSin, 1, kFloats, std::sin(x));
WRING_MAP_FUNCTION(kCos, 1, kFloats, std::cos(x));
WRING_MAP_FUNCTION(kTan, 1, kFloats, std::tan(x));
WRING_MAP_FUNCTION(kAsin, 1, kFloats, std::asin(x));
WRING_MAP_FUNCTION(kAcos, 1, kFloats, std::acos(x));
WRING_MAP_FUNCTION(kAtan, 1, kFloats, std::atan(x));
WRING_MAP_FUNCTION(kSinh, 1, kFloats, std::sinh(x));
WRING_MAP_FUNCTION(kCosh, 1, kFloats, std::cosh(x));
WRING_MAP_FUNCTION(kTanh, 1, kFloats, tanh(x));
WRING_MAP_FUNCTION(kAsinh, 1, kFloats, std::asinh(x));
WRING_MAP_FUNCTION(kAcosh, 1, kFloats, std::acosh(x));
WRING_MAP_FUNCTION(kAtanh, 1, kFloats, std::atanh(x));
WRING_MAP_FUNCTION(kRelu, 1, kNumbers, is_negative(x) ? T{0} : x);
WRING_MAP_FUNCTION(kSigmoid, 1, kFloats, sigmoid(x));
WRING_MAP_FUNCTION(kSoftplus, 1, kFloats, softplus(x));
WRING_MAP_FUNCTION(kGelu, 1, kFloats, gelu(x));
WRING_MAP_FUNCTION(kGeluTanh, 1, kFloats, gelu_tanh(x));
WRING_MAP_FUNCTION(kHardSwish, 1, kFloats, hard_sigmoid(x, T{1} / 6, T{0.5}) * x);
WRING_MAP_FUNCTION(kAffine, 1, kFloats, (alpha * x) + beta);
WRING_MAP_FUNCTION(kClamp, 1, kNumbers, clamp(x, alpha, beta));
WRING_MAP_FUNCTION(kLeakyRelu, 1, kFloats, x < 0 ? alpha * x : x);
WRING_MAP_FUNCTION(kElu, 1, kFloats, x < 0 ? alpha * (exp(x) - 1) : x);
WRING_MAP_FUNCTION(kHardSigmoid, 1, kFloats, hard_sigmoid(x, alpha, beta));
WRING_MAP_FUNCTION(kSwish, 1, kFloats, x / (1 + exp(-alpha * x)));
WRING_MAP_FUNCTION(kIsNan, 1, kFloats, is_nan(x));
WRING_MAP_FUNCTION(kIsInf, 1, kFloats, abs(x) == kInfinity<T>);
WRING_MAP_FUNCTION(kNot, 1, kLogic, x == 0);
WRING_MAP_FUNCTION(kBitNot, 1, kIntegers, ~x);

WRING_MAP_FUNCTION(kAdd, 2, kNumbers, add(x, y));
WRING_MAP_FUNCTION(kSub, 2, kNumbers, subtract(x, y));
WRING_MAP_FUNCTION(kMul, 2, kNumbers, multiply(x, y));
WRING_MAP_FUNCTION(kDiv, 2, kNumbers, divide(x, y));
WRING_MAP_FUNCTION(kPow, 2, kNumbers, power(x, y));
WRING_MAP_FUNCTION(kMin, 2, kNumbers, min(x, y));
WRING_MAP_FUNCTION(kMax, 2, kNumbers, max(x, y));
WRING_MAP_FUNCTION(kMod, 2, kNumbers, mod(x, y));
WRING_MAP_FUNCTION(kFmod, 2, kNumbers, fmod(x, y));
WRING_MAP_FUNCTION(kPRelu, 2, kNumbers, is_negative(x) ? multiply(x, y) : x);
WRING_MAP_FUNCTION(kEqual, 2, kNumbers, x == y);
WRING_MAP_FUNCTION(kLess, 2, kNumbers, x < y);
WRING_MAP_FUNCTION(kLessEqual, 2, kNumbers, x <= y);
WRING_MAP_FUNCTION(kAnd, 2, kLogic, (x != 0) && (y != 0));
WRING_MAP_FUNCTION(kOr, 2, kLogic, (x | y) != 0);
WRING_MAP_FUNCTION(kXor, 2, kLogic, (x != 0) != (y != 0));
WRING_MAP_FUNCTION(kBitAnd, 2, kIntegers, (x & y));
WRING_MAP_FUNCTION(kBitOr, 2, kIntegers, x | y);
WRING_MAP_FUNCTION(kBitXor, 2, kIntegers, x ^ y);
WRING_MAP_FUNCTION(kShiftLeft, 2, kIntegers, shift_left(x, y));
WRING_MAP_FUNCTION(kShiftRight, 2, kIntegers, shift_right(x, y));

WRING_MAP_FUNCTION(kClampGrad, 2, kFloats, clamp_gradient(x, y, alpha, beta));
WRING_MAP_FUNCTION(kLeakyReluGrad, 2, kFloats, x > 0 ? y : alpha * y);
WRING_MAP_FUNCTION(kGeluGrad, 2, kFloats, gelu_slope(x) * y);
WRING_MAP_FUNCTION(kGeluTanhGrad, 2, kFloats, gelu_tanh_slope(x) * y);
WRING_MAP_FUNCTION(kHardSwishGrad, 2, kFloats, hard_swish_slope(x) * y);
WRING_MAP_FUNCTION(kSwishGrad, 2, kFloats, swish_slope(alpha* x) * y);
WRING_MAP_FUNCTION(kSigmoidGrad, 2, kFloats, (1 - x) * x * y);
WRING_MAP_FUNCTION(kTanhGrad, 2, kFloats, (1 - x * x) * y);

WRING_MAP_FUNCTION(kSelect, 3, kMoves, x != 0 ? y : z);
WRING_MAP_FUNCTION(kMultiplyAdd, 3, kNumbers, add(multiply(x, y), z));
WRING_MAP_FUNCTION(kQuantize, 3, kFloats, quantize(x, y, z, alpha, beta));
WRING_MAP_FUNCTION(kDequantize, 3, kFloats, (x - z) * y);
WRING_MAP_FUNCTION(kFakeQuantize, 3, kFloats, (quantize(x, y, z, alpha, beta) - z) * y);

WRING_MAP_FUNCTION(kFakeQuantizeGrad, 4, kFloats, is_in_range(x, y, z, alpha, beta) ? w : T{0});
WRING_MAP_FUNCTION(kFakeQuantizeScaleGrad, 4, kFloats, step_size_slope(x, y, z, alpha, beta) * w);

#undef WRING_MAP_FUNCTION

// Calls visit(MapFunction<op>{}).
template <typename Visitor>
WRING_HOST_DEVICE void visit_map_function(MapOp op, const Visitor& visit) {
  [&]<int... codes>(std::integer_sequence<int, codes...>) {
    // Stopping at the first match lets compilers make a jump table of it.
    static_cast<void>(((op == static_cast<MapOp>(codes) &&
                        (visit(MapFunction<static_cast<MapOp>(codes)>{}), true)) ||
                       ...));
  }(std::make_integer_sequence<int, kMapOpCount>{});
}

// A reduction folds elements into a Total with combine(), in any grouping, from identity().
template <typename T>
struct Sum {
  using Total = std::conditional_t<kIsFloat<T>, double, T>;
  WRING_HOST_DEVICE static Total identity() { return 0; }
  WRING_HOST_DEVICE static Total combine(Total a, Total b) { return add(a, b); }
};

template <typename T>
struct Product {
  using Total = std::conditional_t<kIsFloat<T>, double, T>;
  WRING_HOST_DEVICE static Total identity() { return 1; }
  WRING_HOST_DEVICE static Total combine(Total a, Total b) { return multiply(a, b); }
};

// beats() says whether a later element replaces the best so far, for kArgMin and kArgMax. As in
// NumPy, the first NaN wins.
template <typename T>
struct Minimum {
  using Total = T;
  WRING_HOST_DEVICE static T identity() {
    return kIsFloat<T> ? kInfinity<T> : std::numeric_limits<T>::max();
  }
  WRING_HOST_DEVICE static T combine(T a, T b) { return min(a, b); }
  WRING_HOST_DEVICE static bool beats(T later, T best) { return !(later >= best) && !is_nan(best); }
};

template <typename T>
struct Maximum {
  using Total = T;
  WRING_HOST_DEVICE static T identity() {
    return kIsFloat<T> ? -kInfinity<T> : std::numeric_limits<T>::lowest();
  }
  WRING_HOST_DEVICE static T combine(T a, T b) { return max(a, b); }
  WRING_HOST_DEVICE static bool beats(T later, T best) { return !(later <= best) && !is_nan(best); }
};

template <typename T>
struct AbsoluteMaximum {
  using Total = T;
  WRING_HOST_DEVICE static T identity() { return 0; }
  WRING_HOST_DEVICE static T combine(T a, T b) { return max(a, abs(b)); }
};

// Returns visit(reduction). kArgMin and kArgMax give Minimum and Maximum.
template <typename T, typename Visitor>
WRING_HOST_DEVICE auto visit_reduction(ReduceOp op, const Visitor& visit) {
  if (op == ReduceOp::kSum) return visit(Sum<T>{});
  if (op == ReduceOp::kProduct) return visit(Product<T>{});
  if (op == ReduceOp::kAbsMax) return visit(AbsoluteMaximum<T>{});
  if (op == ReduceOp::kMin || op == ReduceOp::kArgMin) return visit(Minimum<T>{});
  return visit(Maximum<T>{});
}

// The same for a ScatterOp other than kAssign.
template <typename T, typename Visitor>
WRING_HOST_DEVICE auto visit_reduction(ScatterOp op, const Visitor& visit) {
  if (op == ScatterOp::kAdd) return visit(Sum<T>{});
  if (op == ScatterOp::kMultiply) return visit(Product<T>{});
  if (op == ScatterOp::kMin) return visit(Minimum<T>{});
  return visit(Maximum<T>{});
}

}  // namespace wring::scalar
