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

int64_t padded_bytes(const TensorRecord& tensor) {
  return round_up(tensor.format->bytes_of(tensor.shape), kUsualAlignment);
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
    offset += padded_bytes(tensor);
  }
  return header + padding_after(std::ssize(header));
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

int64_t container_bytes(const Metadata& metadata, const std::vector<OutgoingTensor>& tensors) {
  int64_t bytes = std::ssize(header_of(metadata, tensors));
  for (const OutgoingTensor& tensor : tensors) bytes += padded_bytes(tensor);
  return bytes;
}

std::vector<FilePiece> container_pieces(const std::filesystem::path& file, const Metadata& metadata,
                                        const std::vector<OutgoingTensor>& tensors) {
  std::vector<FilePiece> pieces;
  int64_t offset = std::ssize(header_of(metadata, tensors));
  for (const OutgoingTensor& tensor : tensors) {
    pieces.push_back({file, offset, tensor.format->bytes_of(tensor.shape), tensor.produce});
    offset += padded_bytes(tensor);
  }
  return pieces;
}

void write_container(std::ostream& out, const Metadata& metadata,
                     const std::vector<OutgoingTensor>& tensors, TensorBytes content) {
  out << header_of(metadata, tensors);
  for (const OutgoingTensor& tensor : tensors) {
    if (!out) return;
    if (content == TensorBytes::kLeftOut) {
      leave_room(out, padded_bytes(tensor));
      continue;
    }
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
