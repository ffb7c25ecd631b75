#pragma once

#include "core/tensor/dtype.h"
#include "core/tensor/scalar_math.h"

// How each type is stored, and conversions of single values, the same on every device.
namespace wring::scalar {

// A type that C++ lacks is a struct: value() widens it exactly, and from() narrows to it.
struct Float16 {
  using Wide = float;
  uint16_t bits;

  WRING_HOST_DEVICE float value() const {
    const uint32_t magnitude = bits & 0x7FFFU;
    const uint32_t normal = (magnitude << 13U) + ((magnitude >= 0x7C00 ? 224U : 112U) << 23U);
    const float subnormal = static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F;
    const uint32_t widened = magnitude < 0x400 ? std::bit_cast<uint32_t>(subnormal) : normal;
    return std::bit_cast<float>(widened | ((bits & 0x8000U) << 16U));
  }

  WRING_HOST_DEVICE static Float16 from(float x) {
    const float size = std::fabs(x);
    const auto magnitude = std::bit_cast<uint32_t>(size);
    const uint32_t normal = (magnitude - (112U << 23U) + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
    // Floats just above one half are spaced as float16's subnormals are.
    const uint32_t subnormal = std::bit_cast<uint32_t>(size + 0.5F) - std::bit_cast<uint32_t>(0.5F);
    const uint32_t finite = size < 0x1p-14F ? subnormal : normal;
    const uint32_t other = is_nan(x) ? 0x7E00 : 0x7C00;
    const uint32_t sign = (std::bit_cast<uint32_t>(x) >> 16U) & 0x8000U;
    return {static_cast<uint16_t>(sign | (size < 0x1p16F ? finite : other))};
  }
};

struct BFloat16 {
  using Wide = float;
  uint16_t bits;

  WRING_HOST_DEVICE float value() const { return std::bit_cast<float>(uint32_t{bits} << 16U); }

  WRING_HOST_DEVICE static BFloat16 from(float x) {
    const auto wide = std::bit_cast<uint32_t>(x);
    const uint32_t rounded = is_nan(x) ? wide | 0x400000U : wide + 0x7FFFU + ((wide >> 16U) & 1U);
    return {static_cast<uint16_t>(rounded >> 16U)};
  }
};

// It saturates. A code beyond the largest is NaN; if there is none, NaN becomes zero.
template <uint32_t kExponentBits, uint32_t kFractionBits, uint32_t kLargest>
struct SmallFloat {
  using Wide = float;
  static constexpr uint32_t kSignBit = kExponentBits + kFractionBits;
  static constexpr uint32_t kMagnitudes = (1U << kSignBit) - 1;
  static constexpr uint32_t kBias = (1U << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kDropped = 23 - kFractionBits;
  static constexpr uint32_t kRebias = (127 - kBias) << 23U;
  static constexpr float kLeastNormal = 2.0F / (1U << kBias);
  static constexpr float kLeast = kLeastNormal / (1U << kFractionBits);
  uint8_t bits;

  WRING_HOST_DEVICE float value() const {
    const uint32_t magnitude = bits & kMagnitudes;
    const uint32_t normal = magnitude > kLargest ? 0x7FC00000U : (magnitude << kDropped) + kRebias;
    const float subnormal = static_cast<float>(static_cast<int32_t>(magnitude)) * kLeast;
    const bool is_normal = magnitude >= 1U << kFractionBits;
    const uint32_t sign = (uint32_t{bits} >> kSignBit) << 31U;
    return std::bit_cast<float>((is_normal ? normal : std::bit_cast<uint32_t>(subnormal)) | sign);
  }

  WRING_HOST_DEVICE static SmallFloat from(float x) {
    constexpr float kSpaced = kLeast * 0x1p23F;  // floats above it are spaced as the subnormals are
    const float size = std::fabs(x);
    const auto magnitude = std::bit_cast<uint32_t>(size);
    const uint32_t half = (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1U);
    const uint32_t normal = (magnitude - kRebias + half) >> kDropped;
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(size + kSpaced) - std::bit_cast<uint32_t>(kSpaced);
    const uint32_t bounded = normal < kLargest ? normal : kLargest;
    const uint32_t number = size < kLeastNormal ? subnormal : bounded;
    const uint32_t sign = (std::bit_cast<uint32_t>(x) >> 31U) << kSignBit;
    constexpr uint32_t kNan = kLargest < kMagnitudes ? kMagnitudes : 0;
    return {static_cast<uint8_t>(sign | (is_nan(x) ? kNan : number))};
  }
};

using Float8 = SmallFloat<4, 3, 0x7E>;
using Float4 = SmallFloat<2, 1, 0x7>;

template <typename Byte>
struct Nibble {
  using Wide = Byte;
  Byte byte;

  WRING_HOST_DEVICE Byte value() const { return byte; }
  WRING_HOST_DEVICE static Nibble from(Byte x) {
    return {static_cast<Byte>(static_cast<Byte>(x << 4) >> 4)};
  }
};

// Unlike bool, it may hold any byte that a file does.
struct Boolean {
  using Wide = bool;
  uint8_t byte;

  WRING_HOST_DEVICE uint8_t value() const { return byte != 0 ? 1 : 0; }
  WRING_HOST_DEVICE static Boolean from(bool x) { return {static_cast<uint8_t>(x)}; }
};

// Truncates towards zero. NaN gives zero, and values out of range the nearest integer.
template <typename Integer, typename Float>
WRING_HOST_DEVICE Integer truncate(Float x) {
  using Limits = std::numeric_limits<Integer>;
  constexpr Float kEnd = static_cast<Float>(Integer{1} << (Limits::digits - 1)) * 2;
  const Float bounded = x >= Limits::lowest() ? x : static_cast<Float>(Limits::lowest());
  const auto within = static_cast<Integer>((is_nan(x) || x >= kEnd) ? 0 : bounded);
  return x >= kEnd ? Limits::max() : within;
}

// An inexact result has its last bit set, so that rounding it again to fewer bits is right.
WRING_HOST_DEVICE inline float round_to_odd(double x) {
  const auto nearest = static_cast<float>(x);
  if (nearest == x || is_nan(x)) return nearest;
  const uint32_t overshoot = std::fabs(nearest) > std::fabs(x) ? 1 : 0;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(nearest) - overshoot) | 1U);
}

// Floats round to nearest, ties to even. Integers wrap.
template <typename To, typename From>
WRING_HOST_DEVICE To convert(From x) {
  if constexpr (std::is_class_v<From>) {
    return convert<To>(x.value());
  } else if constexpr (std::is_class_v<To>) {
    if constexpr (kIsFloat<typename To::Wide> && !std::is_same_v<From, float>) {
      return To::from(round_to_odd(static_cast<double>(x)));
    } else {
      return To::from(convert<typename To::Wide>(x));
    }
  } else if constexpr (kIsFloat<From> && !kIsFloat<To> && !std::is_same_v<To, bool>) {
    return static_cast<To>(truncate<std::conditional_t<(sizeof(To) < 4), int32_t, To>>(x));
  } else {
    return static_cast<To>(x);
  }
}

// Returns visit(T{}) for the T that stores `type`. The switch has no default, so that a new type
// does not compile until it is listed.
template <typename Visitor>
WRING_HOST_DEVICE auto visit_stored_type(DType type, const Visitor& visit) {
  // clang-format off
  switch (type) {
    case DType::kFloat32: return visit(float{});
    case DType::kFloat64: return visit(double{});
    case DType::kFloat16: return visit(Float16{});
    case DType::kBFloat16: return visit(BFloat16{});
    case DType::kInt64: return visit(int64_t{});
    case DType::kInt32: return visit(int32_t{});
    case DType::kInt16: return visit(int16_t{});
    case DType::kInt8: return visit(int8_t{});
    case DType::kInt4: return visit(Nibble<int8_t>{});
    case DType::kUInt64: return visit(uint64_t{});
    case DType::kUInt32: return visit(uint32_t{});
    case DType::kUInt16: return visit(uint16_t{});
    case DType::kUInt8: return visit(uint8_t{});
    case DType::kUInt4: return visit(Nibble<uint8_t>{});
    case DType::kFloat8: return visit(Float8{});
    case DType::kFloat4: return visit(Float4{});
    case DType::kBool: break;
  }
  // clang-format on
  return visit(Boolean{});
}

// The same for the four types that devices do arithmetic in.
template <typename Visitor>
WRING_HOST_DEVICE auto visit_compute_type(DType type, const Visitor& visit) {
  if (type == DType::kFloat32) return visit(float{});
  if (type == DType::kFloat64) return visit(double{});
  if (type == DType::kInt64) return visit(int64_t{});
  return visit(uint64_t{});
}

// The same for an unsigned integer as wide as `type`, which serves to move its elements.
template <typename Visitor>
auto visit_bits_type(DType type, const Visitor& visit) {
  const size_t bytes = size_of(type);
  if (bytes == 1) return visit(uint8_t{});
  if (bytes == 2) return visit(uint16_t{});
  if (bytes == 4) return visit(uint32_t{});
  return visit(uint64_t{});
}

}  // namespace wring::scalar
