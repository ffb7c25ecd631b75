#include "core/tensor/dtype.h"

#include <array>

#include "core/base/error.h"

namespace wring {
namespace {

struct Description {
  const char* name;
  int bits;
  bool is_signed;
};

// In the order of DType.
constexpr auto kDescriptions = std::to_array<Description>({
    {"float32", 32, true},
    {"float64", 64, true},
    {"float16", 16, true},
    {"bfloat16", 16, true},
    {"int64", 64, true},
    {"int32", 32, true},
    {"int16", 16, true},
    {"int8", 8, true},
    {"int4", 4, true},
    {"uint64", 64, false},
    {"uint32", 32, false},
    {"uint16", 16, false},
    {"uint8", 8, false},
    {"uint4", 4, false},
    {"bool", 1, false},
});

const Description& describe(DType type) { return kDescriptions.at(static_cast<size_t>(type)); }

}  // namespace

size_t size_of(DType type) { return (describe(type).bits + 7) / 8; }

const char* name_of(DType type) { return describe(type).name; }

bool is_floating(DType type) { return type <= DType::kBFloat16; }

IntegerRange range_of(DType type) {
  const Description& description = describe(type);
  if (is_floating(type) || description.bits > 32) {
    throw InputError("expected an integer type of at most 32 bits, got {}", description.name);
  }
  const int64_t count = int64_t{1} << description.bits;
  if (description.is_signed) return {-count / 2, count / 2 - 1};
  return {0, count - 1};
}

}  // namespace wring
