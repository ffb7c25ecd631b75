#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <limits>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/files/onnx.h"
#include "core/files/onnx/proto.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

namespace fs = std::filesystem;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;
using onnx::TensorProto;

static_assert(std::endian::native == std::endian::little, "tensors are mapped as ONNX stores them");

constexpr size_t kSmallestMappedTensor = 1024;
constexpr uint64_t kSmallestCostlyCopy = uint64_t{256} << 20U;
// Protobuf's own limit. Each sub-graph takes three levels, and the innermost one's types six more.
constexpr int kDeepestMessage = 100;
constexpr int kDeepestSubgraph = (kDeepestMessage - 6) / 3;
constexpr size_t kLargestMessage = std::numeric_limits<int>::max();
constexpr int64_t kMostElements = int64_t{1} << 56U;
constexpr int64_t kLargestSparseBytes = int64_t{1} << 32U;
// An external_data key that marks data left in the model's own file.
constexpr const char* kInModelFile = "wring.in_model_file";

const char* why_not_onnx(std::string_view bytes) {
  const auto has = [&](size_t offset, std::string_view magic) {
    return bytes.size() >= offset && bytes.substr(offset).starts_with(magic);
  };
  if (bytes.empty()) return "the file is empty; export or download the model again";
  if (has(0, "version https://git-lfs")) {
    return "this is a Git LFS pointer, not the model; fetch it with `git lfs pull`";
  }
  if (has(0, "PK\x03\x04") || has(0, "\x80\x02") || has(0, "\x80\x04")) {
    return "this is a zip or pickle file, such as PyTorch saves, not an ONNX model; export the "
           "model to ONNX (torch.onnx.export)";
  }
  if (has(8, "{\"")) {
    return "this is a safetensors file, which has weights but no graph; export the model to ONNX";
  }
  if (bytes.size() > kLargestMessage) {
    return "the file is over the limit of 2 GiB for an ONNX model; save its weights as external "
           "data, which has no limit (onnx.save_model with save_as_external_data=True)";
  }
  return "this is not an ONNX model, or it is cut short; export or download it again";
}

const std::string* find_entry(const TensorProto& proto, std::string_view key) {
  for (const auto& entry : proto.external_data()) {
    if (entry.key() == key) return &entry.value();
  }
  return nullptr;
}

uint64_t number_entry(const TensorProto& proto, std::string_view key, uint64_t fallback) {
  const std::string* text = find_entry(proto, key);
  if (text == nullptr) return fallback;
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), number);
  if (error != std::errc{} || end != text->data() + text->size()) {
    throw InputError("its external data has the {} '{}'; export the model again", key, *text);
  }
  return number;
}

// Fields that, appended to a serialized TensorProto, say where in the file its data was left.
std::string reference_fields(size_t offset, size_t length) {
  TensorProto reference;
  add_entry(reference, kInModelFile, "");
  add_entry(reference, "offset", std::to_string(offset));
  add_entry(reference, "length", std::to_string(length));
  return reference.SerializeAsString();
}

void append_varint(std::string& bytes, uint64_t value) {
  std::array<uint8_t, 10> buffer{};
  bytes.append(buffer.data(), CodedOutputStream::WriteVarint64ToArray(value, buffer.data()));
}

bool is_inside(const fs::path& file, const fs::path& folder) {
  const fs::path relative = file.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

Shape checked_shape(const google::protobuf::RepeatedField<int64_t>& dims) {
  Shape shape(dims.begin(), dims.end());
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || size > kMostElements / count) {
      throw InputError("its shape {} is impossible; export the model again", to_string(shape));
    }
    count *= std::max<int64_t>(size, 1);
  }
  return shape;
}

void check_size(const Shape& shape, DType dtype, uint64_t bytes) {
  if (std::cmp_equal(bytes, stored_size(shape, dtype))) return;
  throw InputError("{} {} takes {} bytes, but it has {}; export the model again", name_of(dtype),
                   to_string(shape), stored_size(shape, dtype), bytes);
}

// The result shares `bytes` if they have an owner.
Tensor from_stored_bytes(std::string_view bytes, const Shape& shape, DType dtype,
                         const std::shared_ptr<const void>& owner = nullptr) {
  check_size(shape, dtype, bytes.size());
  if (!is_four_bits(dtype)) {
    return owner ? Tensor::borrow(owner, bytes.data(), shape, dtype)
                 : Tensor::copy_of(bytes.data(), shape, dtype);
  }
  Tensor tensor = Tensor::empty(shape, dtype);
  auto* elements = static_cast<int8_t*>(tensor.address());
  const int sign = dtype == DType::kInt4 ? 8 : 0;
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
    const int nibble = (static_cast<uint8_t>(bytes[i / 2]) >> (i % 2 * 4)) & 15;
    elements[i] = static_cast<int8_t>((nibble ^ sign) - sign);
  }
  return tensor;
}

// A typed field holds an element, or two packed ones, in the low bytes of each number.
template <typename T>
Tensor from_field(const google::protobuf::RepeatedField<T>& field, const Shape& shape,
                  DType dtype) {
  const size_t width = size_of(dtype);
  std::string bytes(field.size() * width, '\0');
  for (int i = 0; i < field.size(); ++i) std::memcpy(&bytes[i * width], &field[i], width);
  return from_stored_bytes(bytes, shape, dtype);
}

// `indices` holds a row-major position, or a row of coordinates, for each of `count` values.
std::vector<int64_t> sparse_positions(const Tensor& indices, int64_t count, const Shape& shape) {
  const Shape extents = indices.rank() == 2 ? shape : Shape{element_count(shape)};
  if (indices.size() != count * std::ssize(extents)) {
    throw InputError("its indices {} do not fit its {} values; export the model again",
                     to_string(indices.shape()), count);
  }
  const std::vector<int64_t> coordinates = indices.to_vector<int64_t>();
  std::vector<int64_t> positions(count, 0);
  for (size_t i = 0; i < coordinates.size(); ++i) {
    const int64_t extent = extents[i % extents.size()];
    if (coordinates[i] < 0 || coordinates[i] >= extent) {
      throw InputError("its index {} is out of range; export the model again", coordinates[i]);
    }
    int64_t& position = positions[i / extents.size()];
    position = position * extent + coordinates[i];
  }
  return positions;
}

Tensor densify(const Tensor& values, const Tensor& indices, const Shape& shape) {
  if (stored_size(shape, values.dtype()) > kLargestSparseBytes) {
    throw InputError("it is sparse, and too large to expand to {}; save it dense",
                     to_string(shape));
  }
  const std::vector<int64_t> positions = sparse_positions(indices, values.size(), shape);
  Tensor dense = full(shape, 0, values.dtype());
  const size_t width = size_of(values.dtype());
  for (size_t i = 0; i < positions.size(); ++i) {
    std::memcpy(static_cast<char*>(dense.address()) + positions[i] * width,
                static_cast<const char*>(values.address()) + i * width, width);
  }
  return dense;
}

Tensor frozen_or_named_error(const std::string& name, const std::function<Tensor()>& read) {
  try {
    Tensor tensor = read();
    tensor.freeze();
    return tensor;
  } catch (const InputError& error) {
    throw InputError("tensor '{}': {}", name, error.what());
  }
}

}  // namespace

TensorFiles::TensorFiles(const fs::path& path)
    : path_(path), file_(std::make_shared<MappedFile>(path)) {}

onnx::ModelProto TensorFiles::parse_model() {
  onnx::ModelProto proto;
  if (!parse(proto) || !proto.has_graph() || proto.opset_import().empty()) {
    throw InputError(why_not_onnx(file_->bytes()));
  }
  return proto;
}

TensorProto TensorFiles::parse_tensor() {
  TensorProto proto;
  if (!parse(proto) || !proto.has_data_type()) throw InputError("this is not an ONNX tensor");
  return proto;
}

bool TensorFiles::parse(google::protobuf::Message& message) {
  std::string copy;
  return file_->bytes().size() <= kLargestMessage &&
         copy_without_weights(file_->bytes(), *message.GetDescriptor(), 0, copy) &&
         message.ParseFromString(copy);
}

// Protobuf would copy every weight as it parsed, so it gets the file without them.
bool TensorFiles::copy_without_weights(std::string_view message,
                                       const google::protobuf::Descriptor& type, int depth,
                                       std::string& copy) {
  if (&type == onnx::GraphProto::descriptor() && depth / 3 > kDeepestSubgraph) {
    throw InputError(
        "its sub-graphs nest deeper than the limit of {} levels; export it with fewer "
        "branches and loops inside one another",
        kDeepestSubgraph);
  }
  if (depth > kDeepestMessage) return false;
  const bool is_tensor = &type == TensorProto::descriptor();
  CodedInputStream input(reinterpret_cast<const uint8_t*>(message.data()),
                         static_cast<int>(message.size()));
  while (std::cmp_less(input.CurrentPosition(), message.size())) {
    const int start = input.CurrentPosition();
    const uint32_t tag = input.ReadTag();
    if (WireFormatLite::GetTagWireType(tag) != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      if (!WireFormatLite::SkipField(&input, tag)) return false;
      copy += message.substr(start, input.CurrentPosition() - start);
      continue;
    }
    int length = 0;
    if (!input.ReadVarintSizeAsInt(&length) || !input.Skip(length)) return false;
    std::string_view content = message.substr(input.CurrentPosition() - length, length);
    const int number = WireFormatLite::GetTagFieldNumber(tag);
    if (is_tensor && number == TensorProto::kRawDataFieldNumber &&
        content.size() >= kSmallestMappedTensor) {
      copy += reference_fields(content.data() - file_->bytes().data(), content.size());
      continue;
    }
    std::string inner;
    const google::protobuf::FieldDescriptor* field = type.FindFieldByNumber(number);
    if (is_tensor && number == TensorProto::kExternalDataFieldNumber) {
      note_location(content);
    } else if (field != nullptr && field->message_type() != nullptr) {
      if (!copy_without_weights(content, *field->message_type(), depth + 1, inner)) return false;
      content = inner;
    }
    copy += field_prefix(number, content.size());
    copy += content;
  }
  return true;
}

void TensorFiles::note_location(std::string_view serialized_entry) {
  onnx::StringStringEntryProto entry;
  if (entry.ParseFromString(serialized_entry) && entry.key() == "location") {
    locations_.insert(fs::path(entry.value()).lexically_normal());
  }
}

std::vector<fs::path> TensorFiles::paths() {
  std::vector<fs::path> paths{path_};
  for (const std::string& location : locations_) {
    external_file(location);  // which checks that it may be read
    paths.push_back(path_.parent_path() / location);
  }
  return paths;
}

std::shared_ptr<const MappedFile> TensorFiles::external_file(const std::string& location) {
  std::shared_ptr<const MappedFile>& file = external_files_[location];
  if (file) return file;
  if (!file_) throw InputError("a model given as text cannot have external data");
  const fs::path folder = fs::canonical(fs::absolute(path_).parent_path());
  const fs::path named = (folder / location).lexically_normal();
  std::error_code missing;
  const fs::path real = fs::canonical(named, missing);
  // In a Hugging Face cache, the model and its data are both links into one folder of blobs.
  const bool stays =
      missing || is_inside(real, folder) || is_inside(real, fs::canonical(path_).parent_path());
  if (fs::path(location).is_absolute() || !is_inside(named, folder) || !stays) {
    throw InputError(
        "its external data '{}' leads out of the model's folder; keep the data beside the model",
        location);
  }
  if (missing) {
    throw InputError("its external data {} is missing; copy that file along with the model",
                     named.string());
  }
  file = std::make_shared<MappedFile>(real);
  return file;
}

Tensor TensorFiles::read_mapped(const TensorProto& proto, const Shape& shape, DType dtype) {
  const std::string* location = find_entry(proto, "location");
  const bool is_here = file_ && find_entry(proto, kInModelFile) != nullptr;
  if (!is_here && location == nullptr) {
    throw InputError("its external data has no location; export the model again");
  }
  const std::shared_ptr<const MappedFile> file = is_here ? file_ : external_file(*location);
  const uint64_t offset = number_entry(proto, "offset", 0);
  const uint64_t length = number_entry(proto, "length", stored_size(shape, dtype));
  const std::string_view bytes = file->bytes();
  if (offset > bytes.size() || length > bytes.size() - offset) {
    throw InputError(
        "its {} bytes at offset {} lie past the end of '{}', which has {}; that file "
        "is cut short or belongs to another model",
        length, offset, is_here ? path_.string() : *location, bytes.size());
  }
  if (!is_here && offset % size_of(dtype) != 0 && length >= kSmallestCostlyCopy) {
    log_warning(
        fmt::format("tensor '{}' is copied into every rank's memory, since its offset in '{}' is "
                    "not a multiple "
                    "of {}; save it in a file of its own, and it will be mapped",
                    proto.name(), *location, size_of(dtype)));
  }
  Tensor tensor = from_stored_bytes(bytes.substr(offset, length), shape, dtype, file);
  // It had to be aligned or unpacked.
  if (tensor.address() != bytes.data() + offset) spill_.move_out({&tensor});
  return tensor;
}

Tensor TensorFiles::read_values(const TensorProto& proto) {
  const DType dtype = dtype_from_onnx(proto.data_type());
  const Shape shape = checked_shape(proto.dims());
  if (proto.data_location() == TensorProto::EXTERNAL ||
      find_entry(proto, kInModelFile) != nullptr) {
    return read_mapped(proto, shape, dtype);
  }
  if (!proto.raw_data().empty()) return from_stored_bytes(proto.raw_data(), shape, dtype);
  switch (dtype) {
    case DType::kFloat32:
      return from_field(proto.float_data(), shape, dtype);
    case DType::kFloat64:
      return from_field(proto.double_data(), shape, dtype);
    case DType::kInt64:
      return from_field(proto.int64_data(), shape, dtype);
    case DType::kUInt32:
    case DType::kUInt64:
      return from_field(proto.uint64_data(), shape, dtype);
    default:
      return from_field(proto.int32_data(), shape, dtype);
  }
}

Tensor TensorFiles::read(const TensorProto& proto, const std::string& name) {
  return frozen_or_named_error(name, [&] { return read_values(proto); });
}

Tensor TensorFiles::read(const onnx::SparseTensorProto& proto, const std::string& name) {
  return frozen_or_named_error(name, [&] {
    const Tensor indices =
        proto.has_indices() ? read_values(proto.indices()) : Tensor::empty({0}, DType::kInt64);
    return densify(read_values(proto.values()), indices, checked_shape(proto.dims()));
  });
}

std::string field_prefix(int number, size_t length) {
  std::string prefix;
  append_varint(prefix, WireFormatLite::MakeTag(number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED));
  append_varint(prefix, length);
  return prefix;
}

void add_entry(TensorProto& proto, const std::string& key, const std::string& value) {
  onnx::StringStringEntryProto& entry = *proto.add_external_data();
  entry.set_key(key);
  entry.set_value(value);
}

int64_t stored_size(const Shape& shape, DType dtype) {
  const int64_t count = element_count(shape);
  return is_four_bits(dtype) ? (count + 1) / 2 : count * static_cast<int64_t>(size_of(dtype));
}

void with_stored_bytes(const Tensor& tensor, const std::function<void(std::string_view)>& use) {
  const Tensor dense = row_major(to_device(tensor, host()));
  const std::string_view elements(static_cast<const char*>(dense.address()), dense.byte_count());
  if (!is_four_bits(dense.dtype())) {
    use(elements);
    return;
  }
  std::string packed((elements.size() + 1) / 2, '\0');
  for (size_t i = 0; i < elements.size(); ++i) {
    packed[i / 2] = static_cast<char>(packed[i / 2] | ((elements[i] & 15) << (i % 2 * 4)));
  }
  use(packed);
}

}  // namespace wring
