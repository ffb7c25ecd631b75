#include <cctype>
#include <ranges>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/files/gguf/container.h"

namespace wring::gguf {
namespace {

template <typename Number>
std::string spelled(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string spelled(const std::string& text) { return spelled<uint64_t>(text.size()) + text; }
std::string spelled(ValueType type) { return spelled(static_cast<uint32_t>(type)); }

template <typename Item>
Value list_of(ValueType type, const std::vector<Item>& items) {
  Value list{ValueType::kArray, spelled(type) + spelled<uint64_t>(items.size())};
  for (const Item& item : items) list.bytes += spelled(item);
  return list;
}

std::string padding_after(int64_t bytes) {
  std::string zeros(round_up(bytes, kUsualAlignment) - bytes, '\0');
  return zeros;
}

std::string header_of(const Metadata& metadata, const std::vector<OutgoingTensor>& tensors) {
  std::string header = std::string(kMagic) + spelled(kVersion) + spelled<uint64_t>(tensors.size()) +
                       spelled<uint64_t>(metadata.size());
  for (const auto& [key, value] : metadata) {
    header += spelled(key) + spelled(value.type) + value.bytes;
  }
  int64_t offset = 0;
  for (const OutgoingTensor& tensor : tensors) {
    header += spelled(tensor.name) + spelled<uint32_t>(tensor.shape.size());
    for (const int64_t size : std::views::reverse(tensor.shape)) header += spelled(size);
    header += spelled(tensor.format->id) + spelled(offset);
    offset += round_up(tensor.format->bytes_of(tensor.shape), kUsualAlignment);
  }
  return header + padding_after(std::ssize(header));
}

TensorFormat packed_type(uint32_t id, std::string name, uint32_t file_type) {
  const PackedFormat& packed = find_packed_format(name);
  for (char& letter : name) letter = static_cast<char>(std::toupper(letter));
  return {id, name, packed.scheme.block, packed.block_bytes, file_type, DType::kUInt8, &packed};
}

}  // namespace

Value Value::count(int64_t value) { return {ValueType::kUInt32, spelled<uint32_t>(value)}; }
Value Value::real(double value) { return {ValueType::kFloat32, spelled<float>(value)}; }
Value Value::flag(bool value) { return {ValueType::kBool, spelled(value)}; }
Value Value::text(std::string_view value) {
  return {ValueType::kString, spelled(std::string(value))};
}

Value Value::list(const std::vector<std::string>& values) {
  return list_of(ValueType::kString, values);
}
Value Value::list(const std::vector<float>& values) { return list_of(ValueType::kFloat32, values); }
Value Value::list(const std::vector<int32_t>& values) { return list_of(ValueType::kInt32, values); }

int64_t TensorFormat::bytes_of(const Shape& shape) const {
  if (shape.empty() || shape.back() % block != 0) {
    throw InputError("{} cannot hold a tensor of shape {}", name, to_string(shape));
  }
  return element_count(shape) / block * block_bytes;
}

std::span<const TensorFormat> tensor_formats() {
  static const std::vector<TensorFormat> kFormats{
      {0, "F32", 1, 4, 0, DType::kFloat32},
      {1, "F16", 1, 2, 1, DType::kFloat16},
      {30, "BF16", 1, 2, 32, DType::kBFloat16},
      packed_type(2, "q4_0", 2),
      packed_type(3, "q4_1", 3),
      packed_type(6, "q5_0", 8),
      packed_type(7, "q5_1", 9),
      packed_type(8, "q8_0", 7),
      packed_type(10, "q2_k", 10),
      packed_type(11, "q3_k", 11),
      packed_type(12, "q4_k", 14),
      packed_type(13, "q5_k", 16),
      packed_type(14, "q6_k", 18),
      packed_type(20, "iq4_nl", 25),
      packed_type(23, "iq4_xs", 30),
      packed_type(39, "mxfp4", 38),
  };
  return kFormats;
}

void write_container(std::ostream& out, const Metadata& metadata,
                     const std::vector<OutgoingTensor>& tensors) {
  out << header_of(metadata, tensors);
  for (const OutgoingTensor& tensor : tensors) {
    if (!out) return;
    int64_t written = 0;
    tensor.produce([&](std::string_view bytes) {
      out << bytes;
      written += std::ssize(bytes);
    });
    if (const int64_t size = tensor.format->bytes_of(tensor.shape); written != size) {
      throw Error("tensor '{}' gave {} bytes, and not {}", tensor.name, written, size);
    }
    out << padding_after(written);
  }
}

}  // namespace wring::gguf
