#include "core/files/huggingface/safetensors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "core/base/arithmetic.h"
#include "core/base/context.h"
#include "core/files/huggingface/json.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::huggingface {
namespace {

constexpr size_t kMostAxes = 16;
constexpr uint64_t kMostElements = uint64_t{1} << 48U;

// A sign, an exponent and a fraction in one byte.
struct ByteFloat {
  enum class Specials : uint8_t { kIeee, kOnlyLastIsNan, kNegativeZeroIsNan };

  unsigned fraction_bits;
  int bias;
  Specials specials;

  float decode(unsigned code) const {
    const unsigned magnitude = code & 0x7FU;
    const unsigned unit = 1U << fraction_bits;
    const float sign = code == magnitude ? 1 : -1;
    if (specials == Specials::kIeee && magnitude >= 0x80U - unit) {
      return magnitude % unit == 0 ? sign * INFINITY : NAN;
    }
    if (specials == Specials::kNegativeZeroIsNan ? code == 0x80U : magnitude == 0x7FU) return NAN;
    const auto exponent = static_cast<int>(magnitude / unit);
    const unsigned digits = magnitude % unit + (exponent > 0 ? unit : 0);
    return sign * std::ldexp(static_cast<float>(digits),
                             std::max(exponent, 1) - bias - static_cast<int>(fraction_bits));
  }
};

struct StoredType {
  uint64_t bits;
  std::optional<DType> dtype;
  std::optional<ByteFloat> byte_float;
};

const std::map<std::string, StoredType>& stored_types() {
  using enum ByteFloat::Specials;
  static const std::map<std::string, StoredType> kTypes{
      {"F64", {64, DType::kFloat64}},
      {"F32", {32, DType::kFloat32}},
      {"F16", {16, DType::kFloat16}},
      {"BF16", {16, DType::kBFloat16}},
      {"F8_E4M3", {8, DType::kFloat8, ByteFloat{3, 7, kOnlyLastIsNan}}},
      {"F8_E5M2", {8, {}, ByteFloat{2, 15, kIeee}}},
      {"F8_E4M3FNUZ", {8, {}, ByteFloat{3, 8, kNegativeZeroIsNan}}},
      {"F8_E5M2FNUZ", {8, {}, ByteFloat{2, 16, kNegativeZeroIsNan}}},
      // clang-format off
      {"F8_E8M0", {8}}, {"F6_E2M3", {6}}, {"F6_E3M2", {6}}, {"F4", {4}}, {"C64", {64}},
      {"I8", {8, DType::kInt8}}, {"I16", {16}}, {"I32", {32, DType::kInt32}},
      {"I64", {64, DType::kInt64}}, {"BOOL", {8}},
      {"U8", {8, DType::kUInt8}}, {"U16", {16}}, {"U32", {32}}, {"U64", {64}},
      // clang-format on
  };
  return kTypes;
}

const std::string& stored_name_of(DType dtype) {
  for (const auto& [name, type] : stored_types()) {
    if (type.dtype == dtype) return name;
  }
  throw Error("wring cannot write {} as safetensors", name_of(dtype));
}

const StoredType& find_stored_type(const std::string& name) {
  const auto found = stored_types().find(name);
  if (found != stored_types().end()) return found->second;
  throw InputError("its type, '{}', is none that wring knows; save the model in bfloat16", name);
}

[[noreturn]] void refuse_damage(const std::string& cause) {
  throw InputError("{}; download the file again", cause);
}

Shape read_counts(const Json& entry, const char* key) {
  const Json& list = member(entry, key);
  const auto is_count = [](const Json& item) {
    return item.is_number_unsigned() && item.get<uint64_t>() <= kMostElements;
  };
  if (!list.is_array() || list.size() > kMostAxes || !std::ranges::all_of(list, is_count)) {
    refuse_damage(fmt::format("its `{}` is not a short list of sizes", key));
  }
  return list.get<Shape>();
}

uint64_t count_bits(const Shape& shape, uint64_t bits) {
  // Sizes beside a zero count too, since strides multiply them.
  uint64_t elements = 1;
  for (const int64_t size : shape) {
    const auto factor = std::max<uint64_t>(size, 1);
    if (factor > kMostElements / elements) refuse_damage("its shape is larger than any file");
    elements *= factor;
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : elements * bits;
}

StoredTensor read_entry(const Json& entry, std::string_view data) {
  const Json& type = member(entry, "dtype");
  if (!type.is_string()) refuse_damage("it has no `dtype`");
  StoredTensor tensor{type.get<std::string>(), read_counts(entry, "shape")};
  const uint64_t bits = count_bits(tensor.shape, find_stored_type(tensor.type).bits);
  const Shape ends = read_counts(entry, "data_offsets");
  if (ends.size() != 2 || ends[1] < ends[0] ||
      8 * (ends[1] - ends[0]) != static_cast<int64_t>(bits)) {
    refuse_damage(fmt::format("its `data_offsets` do not span {} in {}", to_string(tensor.shape),
                              tensor.type));
  }
  if (ends[1] > std::ssize(data)) refuse_damage("the file is cut short before the tensor ends");
  tensor.bytes = data.substr(ends[0], ends[1] - ends[0]);
  return tensor;
}

void require_filled(std::string_view data, const StoredTensors& tensors) {
  std::vector<std::pair<const char*, size_t>> spans;
  for (const auto& [name, each] : tensors) spans.emplace_back(each.bytes.data(), each.bytes.size());
  spans.emplace_back(data.data() + data.size(), 0);
  std::ranges::sort(spans);
  const char* end = data.data();
  for (const auto& [start, size] : spans) {
    if (start != end) refuse_damage("its tensors overlap, or leave some of its bytes out");
    end += size;
  }
}

// Puts them in the order of their data, and gives all that comes before that.
std::string lay_out(std::vector<TensorToStore>& tensors) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const TensorToStore& each) { return size_of(each.dtype); });
  Json header{{"__metadata__", {{"format", "pt"}}}};
  int64_t start = 0;
  for (const TensorToStore& each : tensors) {
    header[each.name] = {{"dtype", stored_name_of(each.dtype)},
                         {"shape", each.shape},
                         {"data_offsets", {start, start + each.byte_count()}}};
    start += each.byte_count();
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), sizeof(uint64_t)), ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

}  // namespace

StoredTensors parse_safetensors(std::string_view file, const std::shared_ptr<const void>& owner) {
  refuse_lfs_pointer(file);
  uint64_t length = 0;
  if (file.size() <= sizeof(length) || file[sizeof(length)] != '{') {
    refuse_damage("this is not a safetensors file");
  }
  std::memcpy(&length, file.data(), sizeof(length));
  file.remove_prefix(sizeof(length));
  if (length > file.size()) refuse_damage("the file is cut short before its header ends");
  const Json header = parse_json(file.substr(0, length));
  const std::string_view data = file.substr(length);

  StoredTensors tensors;
  for (const auto& entry : header.items()) {
    if (entry.key() == "__metadata__") continue;
    in_context(fmt::format("tensor '{}'", entry.key()),
               [&] { (tensors[entry.key()] = read_entry(entry.value(), data)).owner = owner; });
  }
  require_filled(data, tensors);
  return tensors;
}

Tensor floats_of(const StoredTensor& stored) {
  const StoredType& type = find_stored_type(stored.type);
  const auto view = [&](DType dtype) {
    return Tensor::borrow(stored.owner, stored.bytes.data(), stored.shape, dtype);
  };
  if (type.dtype == DType::kFloat64) return cast(view(DType::kFloat64), DType::kFloat32);
  if (type.dtype && is_floating(*type.dtype)) return view(*type.dtype);
  if (!type.byte_float) {
    throw InputError(
        "it holds {}, which has no value without scales; start from the model as it was before it "
        "was quantized",
        stored.type);
  }
  std::vector<float> values(256);
  for (unsigned code = 0; code < values.size(); ++code)
    values[code] = type.byte_float->decode(code);
  return take(cast(Tensor::of(values), DType::kBFloat16), cast(view(DType::kUInt8), DType::kInt64),
              0);
}

Tensor view_of(const StoredTensor& stored) {
  const std::optional<DType> dtype = find_stored_type(stored.type).dtype;
  if (!dtype) throw InputError("it holds {}, which wring does not read", stored.type);
  return Tensor::borrow(stored.owner, stored.bytes.data(), stored.shape, *dtype);
}

std::vector<FilePiece> safetensors_pieces(const std::filesystem::path& file,
                                          std::vector<TensorToStore> tensors) {
  std::vector<FilePiece> pieces;
  int64_t offset = std::ssize(lay_out(tensors));
  for (const TensorToStore& each : tensors) {
    const auto produce = [each](const FilePiece::Sink& sink) {
      const Tensor values = row_major(cast(to_device(each.values(), host()), each.dtype));
      sink({static_cast<const char*>(values.address()), static_cast<size_t>(values.byte_count())});
    };
    pieces.push_back({file, offset, each.byte_count(), produce});
    offset += each.byte_count();
  }
  return pieces;
}

void write_safetensors(std::ostream& file, std::vector<TensorToStore> tensors,
                       TensorBytes content) {
  const std::vector<FilePiece> pieces = safetensors_pieces({}, tensors);
  file << lay_out(tensors);
  for (const FilePiece& piece : pieces) {
    content == TensorBytes::kLeftOut
        ? leave_room(file, piece.bytes)
        : piece.produce([&](std::string_view bytes) { file << bytes; });
  }
}

int64_t count_safetensors_bytes(std::vector<TensorToStore> tensors) {
  int64_t bytes = std::ssize(lay_out(tensors));
  for (const TensorToStore& each : tensors) bytes += each.byte_count();
  return bytes;
}

}  // namespace wring::huggingface
