#include "core/data/array_headers.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "core/base/error.h"

namespace wring {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

constexpr std::pair<std::string_view, DType> kNpyTypes[] = {
    {"f4", DType::kFloat32}, {"f8", DType::kFloat64}, {"f2", DType::kFloat16},
    {"i8", DType::kInt64},   {"i4", DType::kInt32},   {"i2", DType::kInt16},
    {"i1", DType::kInt8},    {"u8", DType::kUInt64},  {"u4", DType::kUInt32},
    {"u2", DType::kUInt16},  {"u1", DType::kUInt8},   {"b1", DType::kBool}};

constexpr std::pair<char, DType> kIdxTypes[] = {{0x08, DType::kUInt8},   {0x09, DType::kInt8},
                                                {0x0B, DType::kInt16},   {0x0C, DType::kInt32},
                                                {0x0D, DType::kFloat32}, {0x0E, DType::kFloat64}};

[[noreturn]] void refuse_header(const std::string& origin) {
  throw InputError("{}: the array's header is truncated or damaged; copy or save the file again",
                   origin);
}

int64_t read_big_endian(std::string_view bytes) {
  int64_t value = 0;
  for (const char byte : bytes) value = value * 256 + static_cast<unsigned char>(byte);
  return value;
}

// What follows `key` and its colon in the text of a Python dictionary.
std::string_view value_of(std::string_view key, std::string_view text, const std::string& origin) {
  const size_t colon = text.find(':', text.find(key));
  const size_t start = text.find_first_not_of(": ", colon);
  if (start == std::string_view::npos) refuse_header(origin);
  return text.substr(start);
}

void parse_type(std::string_view text, const std::string& origin, ArrayFormat& format) {
  std::string_view code = text.substr(1, text.find(text[0], 1) - 1);
  format.big_endian = code.starts_with('>');
  if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
  for (const auto& [known, dtype] : kNpyTypes) {
    format.dtype = dtype;
    if (code == known) return;
  }
  std::string content = fmt::format("NumPy's type {:?}", code.substr(0, 16));
  if (code.starts_with('O')) content = "pickled Python objects, such as rows of unequal length";
  if (code.find_first_of("US") == 0) content = "strings";
  if (code.starts_with('c')) content = "complex numbers";
  if (text.starts_with('[')) content = "records with named fields";
  throw InputError(
      "{}: the array holds {}; save a plain array of numbers, such as float32 or int64", origin,
      content);
}

Shape parse_shape(std::string_view text, const std::string& origin) {
  if (!text.starts_with('(')) refuse_header(origin);
  text.remove_prefix(1);
  Shape shape;
  while (true) {
    // Python 2 wrote an L after a long integer.
    text.remove_prefix(std::min(text.size(), text.find_first_not_of(" ,L")));
    if (text.starts_with(')')) return shape;
    int64_t size = 0;
    const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), size);
    if (failure != std::errc() || size < 0) refuse_header(origin);
    shape.push_back(size);
    text.remove_prefix(end - text.data());
  }
}

const std::pair<char, DType>* find_idx_type(char code) {
  return std::ranges::find(kIdxTypes, code, &std::pair<char, DType>::first);
}

}  // namespace

bool is_npy(std::string_view bytes) { return bytes.starts_with(kNpyMagic); }

bool is_idx(std::string_view bytes) {
  return bytes.size() >= 4 && bytes[0] == 0 && bytes[1] == 0 &&
         find_idx_type(bytes[2]) != std::end(kIdxTypes) && bytes[3] > 0;
}

ArrayHeader parse_npy_header(std::string_view bytes, const std::string& origin) {
  constexpr size_t kLengthOffset = kNpyMagic.size() + 2;
  if (!is_npy(bytes) || bytes.size() < kLengthOffset + 4) refuse_header(origin);
  const int version = static_cast<unsigned char>(bytes[kNpyMagic.size()]);
  if (version < 1 || version > 3) {
    throw InputError("{}: .npy version {} is not supported; save it as version 1, 2 or 3", origin,
                     version);
  }
  std::string length(bytes.substr(kLengthOffset, version == 1 ? 2 : 4));
  std::ranges::reverse(length);
  const size_t start = kLengthOffset + length.size();
  const std::string_view text = bytes.substr(start, read_big_endian(length));

  ArrayHeader header{.size = start + read_big_endian(length)};
  if (header.size > kMaxHeaderBytes) {
    throw InputError(
        "{}: the array's header claims {} bytes, which is over the limit of {}; save a "
        "plain array of numbers again, with numpy.save",
        origin, header.size, kMaxHeaderBytes);
  }
  if (header.size > bytes.size()) refuse_header(origin);
  parse_type(value_of("descr", text, origin), origin, header.format);
  header.format.fortran_order = value_of("fortran_order", text, origin).starts_with("True");
  header.format.shape = parse_shape(value_of("shape", text, origin), origin);
  return header;
}

ArrayHeader parse_idx_header(std::string_view bytes, const std::string& origin) {
  if (!is_idx(bytes)) refuse_header(origin);
  ArrayHeader header{.size = 4 + 4 * static_cast<size_t>(static_cast<unsigned char>(bytes[3]))};
  if (header.size > bytes.size()) refuse_header(origin);
  header.format.dtype = find_idx_type(bytes[2])->second;
  header.format.big_endian = size_of(header.format.dtype) > 1;
  for (size_t offset = 4; offset < header.size; offset += 4) {
    header.format.shape.push_back(read_big_endian(bytes.substr(offset, 4)));
  }
  return header;
}

DType numpy_type(DType dtype) {
  if (dtype == DType::kBFloat16 || is_small_float(dtype)) return DType::kFloat32;
  if (dtype == DType::kInt4) return DType::kInt8;
  if (dtype == DType::kUInt4) return DType::kUInt8;
  return dtype;
}

std::string make_npy_header(DType dtype, const Shape& shape) {
  constexpr size_t kPrefixBytes = kNpyMagic.size() + 4;
  constexpr size_t kAlignment = 64;
  const auto* type =
      std::ranges::find(kNpyTypes, dtype, &std::pair<std::string_view, DType>::second);
  std::string sizes;
  for (const int64_t size : shape) sizes += fmt::format("{},", size);
  std::string text =
      fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({})}}", type->first, sizes);
  text.append(kAlignment - 1 - (kPrefixBytes + text.size()) % kAlignment, ' ').push_back('\n');
  const std::string version_and_length = {1, 0, static_cast<char>(text.size() % 256),
                                          static_cast<char>(text.size() / 256)};
  return std::string(kNpyMagic) + version_and_length + text;
}

}  // namespace wring
