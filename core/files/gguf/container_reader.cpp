#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/files/gguf/container.h"
#include "core/files/gguf/tensor_formats.h"

namespace wring::gguf {
namespace {

constexpr uint64_t kMostEntries = 1 << 16;  // of keys, and of tensors
constexpr uint64_t kMostWeights = uint64_t{1} << 48U;
constexpr size_t kMostTensorAxes = 4;
constexpr double kLargestAlignment = 1 << 20;

[[noreturn]] void refuse_container(const std::string& cause) {
  throw InputError("{}; download or convert the model again", cause);
}

class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(uint64_t count, uint64_t size = 1) {
    if (count > rest_.size() / size) refuse_container("the file is cut short");
    const std::string_view taken = rest_.substr(0, count * size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  template <typename Number>
  Number number() {
    Number value{};
    take(sizeof(value)).copy(reinterpret_cast<char*>(&value), sizeof(value));
    return value;
  }

  std::string_view text() { return take(number<uint64_t>()); }

  ValueType type() {
    const auto code = number<uint32_t>();
    if (code > static_cast<uint32_t>(ValueType::kFloat64)) {
      refuse_container(fmt::format("a key has the unknown type {}", code));
    }
    return static_cast<ValueType>(code);
  }

 private:
  std::string_view rest_;
};

Value read_value(Cursor& cursor, ValueType type) {
  constexpr std::array<uint64_t, 13> kSizes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  const std::string_view start = cursor.rest();
  const ValueType item = type == ValueType::kArray ? cursor.type() : type;
  const uint64_t count = type == ValueType::kArray ? cursor.number<uint64_t>() : 1;
  if (item == ValueType::kArray) refuse_container("a key holds lists within a list");
  if (item == ValueType::kString) {
    for (uint64_t at = 0; at < count; ++at) cursor.text();
  } else {
    cursor.take(count, kSizes.at(static_cast<size_t>(item)));
  }
  return {type, std::string(start.substr(0, start.size() - cursor.rest().size()))};
}

TensorRecord read_record(Cursor& cursor) {
  TensorRecord record{std::string(cursor.text())};
  const auto rank = cursor.number<uint32_t>();
  if (rank == 0 || rank > kMostTensorAxes) {
    refuse_container(fmt::format("tensor '{}' has {} axes", record.name, rank));
  }
  uint64_t weights = 1;
  for (uint32_t axis = 0; axis < rank; ++axis) {
    const auto size = cursor.number<uint64_t>();
    if (size == 0 || size > kMostWeights / weights) {
      refuse_container(fmt::format("tensor '{}' has an axis of size {}", record.name, size));
    }
    weights *= size;
    record.shape.insert(record.shape.begin(), static_cast<int64_t>(size));
  }
  record.format = &find_tensor_format(cursor.number<uint32_t>(), record.name);
  return record;
}

int64_t alignment_of(const Metadata& metadata) {
  const auto found = metadata.find("general.alignment");
  if (found == metadata.end()) return kUsualAlignment;
  const double bytes = found->second.as_number().value_or(0);
  if (bytes >= 1 && bytes <= kLargestAlignment &&
      std::has_single_bit(static_cast<uint32_t>(bytes))) {
    return static_cast<int64_t>(bytes);
  }
  refuse_container("`general.alignment` is not a power of two");
}

}  // namespace

std::optional<double> Value::as_number() const {
  Cursor cursor(bytes);
  switch (type) {
    case ValueType::kUInt8:
      return cursor.number<uint8_t>();
    case ValueType::kInt8:
      return cursor.number<int8_t>();
    case ValueType::kUInt16:
      return cursor.number<uint16_t>();
    case ValueType::kInt16:
      return cursor.number<int16_t>();
    case ValueType::kUInt32:
      return cursor.number<uint32_t>();
    case ValueType::kInt32:
      return cursor.number<int32_t>();
    case ValueType::kUInt64:
      return cursor.number<uint64_t>();
    case ValueType::kInt64:
      return cursor.number<int64_t>();
    case ValueType::kFloat32:
      return cursor.number<float>();
    case ValueType::kFloat64:
      return cursor.number<double>();
    default:
      return std::nullopt;
  }
}

std::optional<std::string> Value::as_text() const {
  if (type != ValueType::kString) return std::nullopt;
  return std::string(Cursor(bytes).text());
}

std::vector<Value> Value::items() const {
  std::vector<Value> all;
  if (type != ValueType::kArray) return all;
  Cursor cursor(bytes);
  const ValueType item = cursor.type();
  for (auto left = cursor.number<uint64_t>(); left > 0; --left) {
    all.push_back(read_value(cursor, item));
  }
  return all;
}

Container parse_container(std::string_view file) {
  if (!file.starts_with(kMagic)) refuse_container("this is not a GGUF file");
  Cursor cursor(file.substr(kMagic.size()));
  // Version 3 differs from 2 only in that a file may be big-endian.
  if (const auto version = cursor.number<uint32_t>(); version != 2 && version != kVersion) {
    refuse_container(
        fmt::format("its version is {}, and wring reads little-endian files of 2 and 3", version));
  }
  const auto tensors = cursor.number<uint64_t>();
  const auto keys = cursor.number<uint64_t>();
  if (std::max(tensors, keys) > kMostEntries) {
    refuse_container(fmt::format("it claims {} keys and {} tensors, and the limit is {} of each",
                                 keys, tensors, kMostEntries));
  }

  Container container;
  for (uint64_t at = 0; at < keys; ++at) {
    const std::string key(cursor.text());
    if (!container.metadata.emplace(key, read_value(cursor, cursor.type())).second) {
      refuse_container(fmt::format("it has the key `{}` twice", key));
    }
  }
  std::set<std::string> names;
  std::vector<int64_t> offsets;
  for (uint64_t at = 0; at < tensors; ++at) {
    const std::string& name = container.tensors.emplace_back(read_record(cursor)).name;
    if (!names.insert(name).second) refuse_container(fmt::format("it has tensor '{}' twice", name));
    offsets.push_back(cursor.number<int64_t>());
  }

  const int64_t alignment = alignment_of(container.metadata);
  const auto position = [&] { return std::ssize(file) - std::ssize(cursor.rest()); };
  const int64_t data = round_up(position(), alignment);
  for (size_t at = 0; at < offsets.size(); ++at) {
    IncomingTensor& tensor = container.tensors[at];
    cursor.take(round_up(position(), alignment) - position());
    if (offsets[at] != position() - data) {
      refuse_container(fmt::format("tensor '{}' does not follow the one before it", tensor.name));
    }
    tensor.bytes = cursor.take(tensor.format->bytes_of(tensor.shape));
  }
  return container;
}

}  // namespace wring::gguf
