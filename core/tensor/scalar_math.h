#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#define WRING_HOST_DEVICE __host__ __device__
#else
#define WRING_HOST_DEVICE
#endif

// Arithmetic on single values, the same on every device. No input is undefined behaviour: integers
// wrap, and NaN propagates. The float32 functions neither branch nor call the C library, so that
// loops over them vectorize.
namespace wring::scalar {

template <typename T>
inline constexpr bool kIsFloat = std::is_floating_point_v<T>;
template <typename T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

// The type in which T's sums and products wrap instead of overflowing.
template <typename T>
using Wrapping = std::conditional_t<kIsFloat<T>, T, uint64_t>;

template <typename T>
WRING_HOST_DEVICE T add(T x, T y) {
  return static_cast<Wrapping<T>>(x) + static_cast<Wrapping<T>>(y);
}

template <typename T>
WRING_HOST_DEVICE T subtract(T x, T y) {
  return static_cast<Wrapping<T>>(x) - static_cast<Wrapping<T>>(y);
}

template <typename T>
WRING_HOST_DEVICE T multiply(T x, T y) {
  return static_cast<Wrapping<T>>(x) * static_cast<Wrapping<T>>(y);
}

template <typename T>
WRING_HOST_DEVICE T negate(T x) {
  return -static_cast<Wrapping<T>>(x);
}

template <typename T>
WRING_HOST_DEVICE bool is_nan(T x) {
  if constexpr (kIsFloat<T>) return std::isnan(x);
  return false;
}

template <typename T>
WRING_HOST_DEVICE bool is_negative(T x) {
  if constexpr (std::is_signed_v<T>) return x < 0;
  return false;
}

template <typename T>
WRING_HOST_DEVICE T abs(T x) {
  if constexpr (kIsFloat<T>) return std::fabs(x);
  return is_negative(x) ? negate(x) : x;
}

template <typename T>
WRING_HOST_DEVICE T sign(T x) {
  const T unless_negative = x > 0 ? T{1} : x;
  return is_negative(x) ? static_cast<T>(-1) : unless_negative;
}

template <typename T>
WRING_HOST_DEVICE T min(T x, T y) {
  const T least = y < x ? y : x;
  return is_nan(y) ? y : least;
}

template <typename T>
WRING_HOST_DEVICE T max(T x, T y) {
  const T greatest = y > x ? y : x;
  return is_nan(y) ? y : greatest;
}

template <typename T>
WRING_HOST_DEVICE T clamp(T x, T lowest, T highest) {
  const T raised = x < lowest ? lowest : x;
  return raised > highest ? highest : raised;
}

template <typename T>
WRING_HOST_DEVICE T divide(T x, T y) {
  if constexpr (!kIsFloat<T>) {
    if (y == 0) return 0;
    if (is_negative(y) && negate(y) == 1) return negate(x);
  }
  return x / y;
}

// The remainder with the sign of x.
template <typename T>
WRING_HOST_DEVICE T fmod(T x, T y) {
  if constexpr (kIsFloat<T>) {
    return std::fmod(x, y);
  } else {
    return y == 0 || abs(y) == 1 ? 0 : x % y;
  }
}

// The remainder with the sign of y.
template <typename T>
WRING_HOST_DEVICE T mod(T x, T y) {
  const T remainder = fmod(x, y);
  return remainder != 0 && is_negative(remainder) != is_negative(y) ? remainder + y : remainder;
}

template <typename T>
WRING_HOST_DEVICE T power(T x, T y) {
  if constexpr (kIsFloat<T>) {
    return std::pow(x, y);
  } else {
    if (is_negative(y) && abs(x) != 1) return 0;
    T result = 1;
    for (auto bits = static_cast<uint64_t>(y); bits != 0; bits >>= 1U, x = multiply(x, x)) {
      if ((bits & 1U) != 0) result = multiply(result, x);
    }
    return result;
  }
}

template <typename T>
WRING_HOST_DEVICE T shift_left(T x, T y) {
  return static_cast<uint64_t>(y) < 64 ? static_cast<uint64_t>(x) << y : 0;
}

template <typename T>
WRING_HOST_DEVICE T shift_right(T x, T y) {
  return static_cast<uint64_t>(y) < 64 ? x >> y : (x >> 63) >> 1;
}

// The coefficients go from the constant term up.
template <typename... Rest>
WRING_HOST_DEVICE float polynomial(float x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) > 0) first += x * polynomial(x, rest...);
  return first;
}

// ln 2 in two parts, the first short enough that its product with an exponent is exact.
inline constexpr float kLn2High = 0.693359375F;
inline constexpr float kLn2Low = -2.12194440e-4F;

WRING_HOST_DEVICE inline double exp(double x) { return std::exp(x); }
WRING_HOST_DEVICE inline float exp(float x) {
  // Adding this rounds to an integer, which then sits in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const float bounded = clamp(x, -104.0F, 89.0F);
  const float shifted = bounded * 1.44269504F + kRounder;
  const float n = shifted - kRounder;
  const float r = bounded - n * kLn2High - n * kLn2Low;
  const float mantissa = polynomial(r, 1.0F, 1.0F, 4.9999988e-1F, 1.6666518e-1F, 4.1669536e-2F,
                                    8.368948e-3F, 1.3751314e-3F);
  // 2^n is applied in two halves, since it may not be a normal number itself.
  const uint32_t exponents =
      std::bit_cast<uint32_t>(shifted) - std::bit_cast<uint32_t>(kRounder) + 254;
  const uint32_t half = exponents >> 1U;
  return mantissa * std::bit_cast<float>(half << 23U) *
         std::bit_cast<float>((exponents - half) << 23U);
}

WRING_HOST_DEVICE inline double log(double x) { return std::log(x); }
WRING_HOST_DEVICE inline float log(float x) {
  // x = m * 2^n with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh((m - 1) / (m + 1)).
  constexpr uint32_t kSqrtHalfBits = 0x3F3504F3;
  const bool is_subnormal = x < 0x1p-126F;
  const uint32_t bits =
      std::bit_cast<uint32_t>(x * (is_subnormal ? 0x1p23F : 1.0F)) - kSqrtHalfBits;
  const float n =
      static_cast<float>(static_cast<int32_t>(bits) >> 23) - (is_subnormal ? 23.0F : 0.0F);
  const float m = std::bit_cast<float>((bits & 0x7FFFFFU) + kSqrtHalfBits);
  const float s = (m - 1) / (m + 1);
  const float log_m = s * polynomial(s * s, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
  const float if_positive = x < kInfinity<float> ? n * kLn2High + (n * kLn2Low + log_m) : x;
  const float otherwise = x == 0 ? -kInfinity<float> : std::numeric_limits<float>::quiet_NaN();
  return x > 0 ? if_positive : otherwise;
}

// erf and tanh are rational fits for least relative error, up to where float32 rounds them to one.
WRING_HOST_DEVICE inline double erf(double x) { return std::erf(x); }
WRING_HOST_DEVICE inline float erf(float x) {
  const float square = x * x;
  const float ratio = polynomial(square, 1.1283791F, 1.9040556e-1F, 5.2748606e-2F, 3.7655784e-3F,
                                 2.8488188e-4F, 2.0500947e-6F) /
                      polynomial(square, 1.0F, 5.0207525e-1F, 1.1410874e-1F, 1.496914e-2F,
                                 1.1625262e-3F, 3.8091748e-5F);
  return std::fabs(x) > 3.92F ? std::copysign(1.0F, x) : clamp(x * ratio, -1.0F, 1.0F);
}

WRING_HOST_DEVICE inline double tanh(double x) { return std::tanh(x); }
WRING_HOST_DEVICE inline float tanh(float x) {
  const float square = x * x;
  const float ratio =
      polynomial(square, 1.0F, 1.3381034e-1F, 3.495597e-3F, 2.0609219e-5F, 1.335483e-8F) /
      polynomial(square, 1.0F, 4.6714348e-1F, 2.5877018e-2F, 3.285649e-4F, 7.7766316e-7F);
  return std::fabs(x) > 9.0F ? std::copysign(1.0F, x) : clamp(x * ratio, -1.0F, 1.0F);
}

template <typename T>
WRING_HOST_DEVICE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

template <typename T>
WRING_HOST_DEVICE T softplus(T x) {
  // The second term restores what rounding the sum lost.
  const T small = exp(-abs(x));
  const T sum = 1 + small;
  return (x < 0 ? 0 : x) + (log(sum) + (small - (sum - 1)) / sum);
}

template <typename T>
WRING_HOST_DEVICE T gelu(T x) {
  return T{0.5} * x * (1 + erf(x * static_cast<T>(0.7071067811865476)));
}

template <typename T>
WRING_HOST_DEVICE T gelu_tanh(T x) {
  const T inner = static_cast<T>(0.7978845608028654) * (x + static_cast<T>(0.044715) * x * x * x);
  return T{0.5} * x * (1 + tanh(inner));
}

template <typename T>
WRING_HOST_DEVICE T hard_sigmoid(T x, T slope, T offset) {
  return clamp<T>(slope * x + offset, 0, 1);
}

template <typename T>
WRING_HOST_DEVICE T quantize(T x, T scale, T zero_point, T lowest, T highest) {
  return clamp(std::nearbyint(x / scale) + zero_point, lowest, highest);
}

template <typename T>
WRING_HOST_DEVICE bool is_in_range(T x, T scale, T zero_point, T lowest, T highest) {
  const T level = std::nearbyint(x / scale) + zero_point;
  return clamp(level, lowest, highest) == level;
}

template <typename T>
WRING_HOST_DEVICE T step_size_slope(T x, T scale, T zero_point, T lowest, T highest) {
  const T steps = x / scale;
  const T passed = is_in_range(x, scale, zero_point, lowest, highest) ? steps : T{0};
  return quantize(x, scale, zero_point, lowest, highest) - zero_point - passed;
}

template <typename T>
WRING_HOST_DEVICE T clamp_gradient(T x, T gradient, T lowest, T highest) {
  const T if_below_highest = x > lowest ? gradient : T{0};
  return x < highest ? if_below_highest : T{0};
}

template <typename T>
WRING_HOST_DEVICE T gelu_slope(T x) {
  const T density = static_cast<T>(0.3989422804014327) * exp(T{-0.5} * x * x);
  return T{0.5} * (1 + erf(x * static_cast<T>(0.7071067811865476))) + x * density;
}

template <typename T>
WRING_HOST_DEVICE T gelu_tanh_slope(T x) {
  constexpr auto kFactor = static_cast<T>(0.7978845608028654);
  const T cubic = static_cast<T>(0.044715) * x * x;
  const T bent = tanh(kFactor * x * (1 + cubic));
  return T{0.5} * (1 + bent + x * (1 - bent * bent) * kFactor * (1 + 3 * cubic));
}

template <typename T>
WRING_HOST_DEVICE T hard_swish_slope(T x) {
  const T unless_low = x < 3 ? x / 3 + T{0.5} : T{1};
  return x <= -3 ? T{0} : unless_low;
}

// Of x * sigmoid(x).
template <typename T>
WRING_HOST_DEVICE T swish_slope(T x) {
  const T gate = sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

// In [0, 1), from as many of the leading bits as T holds.
template <typename T>
WRING_HOST_DEVICE T unit_interval(uint64_t bits) {
  constexpr int kDigits = std::numeric_limits<T>::digits;
  return static_cast<T>(static_cast<int64_t>(bits >> (64 - kDigits))) / (int64_t{1} << kDigits);
}

}  // namespace wring::scalar
