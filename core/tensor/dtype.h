#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace wring {

// Bool and the 4-bit types take one byte an element in memory; only files pack the latter.
// Checkpoints store these numbers, so a type keeps its own for good. Their order means nothing.
enum class DType : uint8_t {
  kFloat32 = 0,
  kFloat64 = 1,
  kFloat16 = 2,
  kBFloat16 = 3,
  kInt64 = 4,
  kInt32 = 5,
  kInt16 = 6,
  kInt8 = 7,
  kInt4 = 8,
  kUInt64 = 9,
  kUInt32 = 10,
  kUInt16 = 11,
  kUInt8 = 12,
  kUInt4 = 13,
  kBool = 14,
  kFloat8 = 15,  // E4M3: it has a NaN, and no infinity
  kFloat4 = 16,  // E2M1: it has neither
};

size_t size_of(DType type);
const char* name_of(DType type);  // NumPy's spelling: "float32"
// The small floats are codes, which mean nothing without a scale, and do not count as floating.
bool is_floating(DType type);
inline bool is_small_float(DType type) { return type == DType::kFloat8 || type == DType::kFloat4; }
// Tensors hold such values one to a byte, and files two.
inline bool is_four_bits(DType type) {
  return type == DType::kInt4 || type == DType::kUInt4 || type == DType::kFloat4;
}

// The least and greatest value of a small float, or an integer type of at most 32 bits.
struct IntegerRange {
  int64_t lowest;
  int64_t highest;
  bool operator==(const IntegerRange&) const = default;
};
IntegerRange range_of(DType type);

template <typename T>
consteval DType dtype_of() {
  if constexpr (std::is_same_v<T, float>) return DType::kFloat32;
  if constexpr (std::is_same_v<T, double>) return DType::kFloat64;
  if constexpr (std::is_same_v<T, int64_t>) return DType::kInt64;
  if constexpr (std::is_same_v<T, int32_t>) return DType::kInt32;
  if constexpr (std::is_same_v<T, int16_t>) return DType::kInt16;
  if constexpr (std::is_same_v<T, int8_t>) return DType::kInt8;
  if constexpr (std::is_same_v<T, uint64_t>) return DType::kUInt64;
  if constexpr (std::is_same_v<T, uint32_t>) return DType::kUInt32;
  if constexpr (std::is_same_v<T, uint16_t>) return DType::kUInt16;
  if constexpr (std::is_same_v<T, uint8_t>) return DType::kUInt8;
  if constexpr (std::is_same_v<T, bool>) return DType::kBool;
}

}  // namespace wring
