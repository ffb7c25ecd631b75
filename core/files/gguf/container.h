#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/files/file_piece.h"
#include "core/graph/packed/packed_format.h"

// GGUF's container, version 3: keys with values, then tensors. It knows nothing of models.
namespace wring::gguf {

constexpr std::string_view kMagic = "GGUF";
constexpr uint32_t kVersion = 3;
constexpr int64_t kUsualAlignment = 32;

// clang-format off
enum class ValueType : uint8_t {
  kUInt8, kInt8, kUInt16, kInt16, kUInt32, kInt32, kFloat32, kBool, kString, kArray,
  kUInt64, kInt64, kFloat64,
};
// clang-format on

// The value of a key, as the file spells it.
struct Value {
  ValueType type;
  std::string bytes;

  static Value count(int64_t value);  // llama.cpp wants 32 bits
  static Value real(double value);
  static Value flag(bool value);
  static Value text(std::string_view value);
  static Value list(const std::vector<std::string>& values);
  static Value list(const std::vector<float>& values);
  static Value list(const std::vector<int32_t>& values);

  // Absent for another type.
  std::optional<double> as_number() const;
  std::optional<std::string> as_text() const;
  std::vector<Value> items() const;  // none, unless it is a list

  bool operator==(const Value&) const = default;
};

using Metadata = std::map<std::string, Value>;

// One of ggml's types. A row is a whole number of blocks.
struct TensorFormat {
  uint32_t id;
  std::string name;
  int64_t block;  // weights
  int64_t block_bytes;
  uint32_t file_type;  // `general.file_type`, of a file that is mostly so
  DType dtype;         // of a view of its bytes
  const PackedFormat* packed = nullptr;

  // Throws InputError unless `block` divides the last size.
  int64_t bytes_of(const Shape& shape) const;
};

// All that the reader and the writer know of types.
std::span<const TensorFormat> tensor_formats();

// Shapes are outermost first, as everywhere in wring. The file has them the other way round.
struct TensorRecord {
  std::string name;
  const TensorFormat* format = nullptr;
  Shape shape;
};

struct OutgoingTensor : TensorRecord {
  using Sink = FilePiece::Sink;
  // Gives all its bytes, in any number of pieces. It is called once, in its turn.
  std::function<void(const Sink&)> produce;
};

// Holds no more than one piece at a time. It stops early if `out` fails, which the caller checks.
void write_container(std::ostream& out, const Metadata& metadata,
                     const std::vector<OutgoingTensor>& tensors,
                     TensorBytes content = TensorBytes::kWritten);
// Its tensors, were it written to `file`.
std::vector<FilePiece> container_pieces(const std::filesystem::path& file, const Metadata& metadata,
                                        const std::vector<OutgoingTensor>& tensors);
// Of what that would write.
int64_t container_bytes(const Metadata& metadata, const std::vector<OutgoingTensor>& tensors);

struct IncomingTensor : TensorRecord {
  std::string_view bytes;
};

struct Container {
  Metadata metadata;
  std::vector<IncomingTensor> tensors;  // they point into the file
};

// Throws InputError. Its time and memory are in step with the header's bytes.
Container parse_container(std::string_view file);

}  // namespace wring::gguf
