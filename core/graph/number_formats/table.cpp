#include <algorithm>
#include <limits>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/graph/number_format.h"
#include "core/graph/number_formats/logarithmic.h"
#include "core/graph/number_formats/small_floats.h"

namespace wring {
namespace {

NumberFormat named_format(const char* name, NumberFormat format) {
  format.name = name;
  return format;
}

// A table's scale meets no other, so it may be as small as a float can.
NumberFormat for_tables(NumberFormat format) {
  format.smallest_scale = std::numeric_limits<float>::min();
  return format;
}

}  // namespace

// Checkpoints store these names.
const std::vector<NumberFormat>& number_formats() {
  static const std::vector<NumberFormat> kFormats{
      named_format("int4", integer_format(DType::kInt8, 4, Symmetry::kSigned)),
      named_format("int8", integer_format(DType::kInt8, 8, Symmetry::kSigned)),
      named_format("uint4", integer_format(DType::kUInt8, 4, Symmetry::kAsymmetric)),
      named_format("uint8", integer_format(DType::kUInt8, 8, Symmetry::kAsymmetric)),
      named_format("balanced4", for_tables(balanced_format(7))),
      named_format("balanced8", for_tables(balanced_format(127))),
      named_format("balanced16", for_tables(balanced_format(32767))),
      named_format("log8", logarithmic_format({0})),
      named_format(kFp8, fp8_format()),
      named_format(kNvfp4, nvfp4_format()),
  };
  return kFormats;
}

const NumberFormat& find_number_format(const std::string& name) {
  const std::vector<NumberFormat>& formats = number_formats();
  const auto found = std::ranges::find(formats, name, &NumberFormat::name);
  if (found != formats.end()) return *found;
  std::vector<std::string> names(formats.size());
  std::ranges::transform(formats, names.begin(), &NumberFormat::name);
  throw InputError("no number format is called '{}'; {}", name, suggest(name, names));
}

}  // namespace wring
