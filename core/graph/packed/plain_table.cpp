// Types whose files keep scales apart from codes. Only a graph holds their blocks: a factor, a byte
// for any multiple or zero point, and the codes.

#include <fmt/format.h>

#include <numeric>

#include "core/graph/number_formats/small_floats.h"
#include "core/graph/packed/packed_format.h"
#include "core/tensor/convert.h"

namespace wring {
namespace {

constexpr int64_t kBlockOfSharedFactor = 16;
constexpr FactorSpan kRow{1, FactorSpan::kAll};
constexpr FactorSpan kMatrix{FactorSpan::kAll, FactorSpan::kAll};

std::vector<float> values_of(DType element) {
  std::vector<float> values(is_four_bits(element) ? 16 : 256);
  std::iota(values.begin(), values.end(), static_cast<float>(range_of(element).lowest));
  for (size_t code = 0; is_small_float(element) && code < values.size(); ++code) {
    const auto bits = static_cast<uint8_t>(code);
    values[code] =
        element == DType::kFloat8 ? scalar::Float8{bits}.value() : scalar::Float4{bits}.value();
  }
  return values;
}

BlockScheme plain_scheme(DType element, int64_t block) {
  return {.levels = values_of(element),
          .group = block,
          .block = block,
          .factor_type = FactorType::kEitherHalf,
          .element = element};
}

PackedFormat laid_out(const std::string& name, const BlockScheme& scheme) {
  constexpr int kFactorBytes = 4;
  const int bits = scheme.code_bits();
  const auto count = static_cast<int>(scheme.block);
  const int start = kFactorBytes + (scheme.has_multiples() || scheme.has_zero_points ? 1 : 0);
  PackedFormat format{name, scheme, start + count * bits / 8};
  if (bits == 4) {
    format.codes.as_pairs(start, count);
  } else {
    format.codes.add(0, count, bits, [=](int i) { return BitLayout::Place{start + i, 0}; });
  }
  if (start > kFactorBytes) {
    (scheme.has_zero_points ? format.offset_multiples : format.multiples).add(0, 1, 8, [](int) {
      return BitLayout::Place{kFactorBytes, 0};
    });
  }
  const int extra = (scheme.shared ? 0 : 16) + (scheme.has_multiples() ? 8 : 0) +
                    (scheme.has_zero_points ? bits : 0);
  format.bits_in_files = bits + static_cast<double>(extra) / count;
  return format;
}

PackedFormat in_groups(DType element, int64_t group) {
  BlockScheme scheme = plain_scheme(element, group);
  scheme.has_zero_points = range_of(element).lowest == 0;
  scheme.offset_sign = scheme.has_zero_points ? -1 : 0;
  return laid_out(fmt::format("{}_g{}", name_of(element), group), scheme);
}

PackedFormat with_shared_factor(const char* name, DType element, FactorSpan span) {
  BlockScheme scheme = plain_scheme(element, kBlockOfSharedFactor);
  scheme.shared = span;
  return laid_out(name, scheme);
}

PackedFormat nvfp4() {
  BlockScheme scheme = plain_scheme(DType::kFloat4, kNvfp4Block);
  scheme.shared = kMatrix;
  scheme.multiples = {0, 0x7E};
  scheme.has_float_multiples = true;
  return laid_out(kNvfp4, scheme);
}

}  // namespace

std::vector<PackedFormat> plain_formats() {
  std::vector<PackedFormat> formats{with_shared_factor("int4", DType::kInt4, kRow),
                                    with_shared_factor("int8", DType::kInt8, kRow),
                                    with_shared_factor(kFp8, DType::kFloat8, kRow),
                                    with_shared_factor("fp8_tensor", DType::kFloat8, kMatrix),
                                    with_shared_factor("fp8_block", DType::kFloat8, {128, 128}),
                                    nvfp4()};
  for (const DType element : {DType::kInt4, DType::kUInt4, DType::kInt8}) {
    for (const int64_t group : {128, 64, 32, 16}) formats.push_back(in_groups(element, group));
  }
  return formats;
}

}  // namespace wring
