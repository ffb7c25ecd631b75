#include "core/files/gguf/tensor_formats.h"

#include <cctype>

#include "core/base/error.h"
#include "core/base/text.h"

namespace wring::gguf {
namespace {

TensorFormat packed_type(uint32_t id, std::string name, uint32_t file_type) {
  const PackedFormat& packed = find_packed_format(name);
  for (char& letter : name) letter = static_cast<char>(std::toupper(letter));
  return {id, name, packed.scheme.block, packed.block_bytes, file_type, DType::kUInt8, &packed};
}

std::string name_of_unread_type(uint32_t id) {
  static const std::map<uint32_t, const char*> kNames{
      {9, "Q8_1"},   {15, "Q8_K"},  {19, "IQ1_S"}, {24, "I8"},    {25, "I16"},
      {26, "I32"},   {27, "I64"},   {28, "F64"},   {29, "IQ1_M"}, {34, "TQ1_0"},
      {35, "TQ2_0"}, {40, "NVFP4"}, {41, "Q1_0"}};
  return kNames.contains(id) ? kNames.at(id) : std::to_string(id);
}

}  // namespace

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
      packed_type(16, "iq2_xxs", 19),
      packed_type(17, "iq2_xs", 20),
      packed_type(18, "iq3_xxs", 23),
      packed_type(20, "iq4_nl", 25),
      packed_type(21, "iq3_s", 26),
      packed_type(22, "iq2_s", 28),
      packed_type(23, "iq4_xs", 30),
      packed_type(39, "mxfp4", 38),
  };
  return kFormats;
}

const TensorFormat& find_tensor_format(uint32_t id, const std::string& tensor) {
  std::vector<std::string> names;
  for (const TensorFormat& format : tensor_formats()) {
    if (format.id == id) return format;
    names.push_back(format.name);
  }
  throw InputError(
      "tensor '{}' is of ggml's type {}, and wring reads only {}; start from the model as it was "
      "before it was quantized",
      tensor, name_of_unread_type(id), join(names, names.size()));
}

}  // namespace wring::gguf
