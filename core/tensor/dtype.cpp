#include "core/tensor/dtype.h"

#include "core/base/error.h"

namespace wring {
namespace {

enum class Family : uint8_t { kFloating, kSigned, kUnsigned };

struct Description {
  const char* name;
  int bits;
  Family family;
};

// With no default, so that a new type does not compile until it is described.
Description describe(DType type) {
  // clang-format off
  switch (type) {
    case DType::kFloat32: return {"float32", 32, Family::kFloating};
    case DType::kFloat64: return {"float64", 64, Family::kFloating};
    case DType::kFloat16: return {"float16", 16, Family::kFloating};
    case DType::kBFloat16: return {"bfloat16", 16, Family::kFloating};
    case DType::kInt64: return {"int64", 64, Family::kSigned};
    case DType::kInt32: return {"int32", 32, Family::kSigned};
    case DType::kInt16: return {"int16", 16, Family::kSigned};
    case DType::kInt8: return {"int8", 8, Family::kSigned};
    case DType::kInt4: return {"int4", 4, Family::kSigned};
    case DType::kUInt64: return {"uint64", 64, Family::kUnsigned};
    case DType::kUInt32: return {"uint32", 32, Family::kUnsigned};
    case DType::kUInt16: return {"uint16", 16, Family::kUnsigned};
    case DType::kUInt8: return {"uint8", 8, Family::kUnsigned};
    case DType::kUInt4: return {"uint4", 4, Family::kUnsigned};
    case DType::kBool: return {"bool", 1, Family::kUnsigned};
    case DType::kFloat8: return {"float8_e4m3fn", 8, Family::kSigned};
    case DType::kFloat4: return {"float4_e2m1fn", 4, Family::kSigned};
  }
  // clang-format on
  throw Error("there is no element type {}", static_cast<int>(type));
}

}  // namespace

size_t size_of(DType type) { return (describe(type).bits + 7) / 8; }

const char* name_of(DType type) { return describe(type).name; }

bool is_floating(DType type) { return describe(type).family == Family::kFloating; }

IntegerRange range_of(DType type) {
  if (type == DType::kFloat8) return {-448, 448};
  if (type == DType::kFloat4) return {-6, 6};
  const Description description = describe(type);
  if (is_floating(type) || description.bits > 32) {
    throw InputError("expected an integer type of at most 32 bits, got {}", description.name);
  }
  const int64_t count = int64_t{1} << description.bits;
  if (description.family == Family::kSigned) return {-count / 2, count / 2 - 1};
  return {0, count - 1};
}

}  // namespace wring
