#pragma once

#include <cereal/archives/binary.hpp>
#include <cereal/types/array.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/utility.hpp>
#include <cereal/types/variant.hpp>
#include <cereal/types/vector.hpp>
#include <sstream>
#include <string>
#include <string_view>

#include "core/base/blob.h"

// Values as bytes, for other ranks and for checkpoints. Each folder's encoding.h adds its types.
// They use cereal, and not protobuf, whose messages end at 2 GB.
//
// Fields go by position, so a change to a stored type needs a new checkpoint format. The functions
// name fields by structured bindings, which stop compiling when a type gains one.
namespace wring {

using Encoder = cereal::BinaryOutputArchive;
using Decoder = cereal::BinaryInputArchive;

template <typename... Values>
std::string encode(const Values&... values) {
  std::ostringstream stream;
  Encoder encoder(stream);
  encoder(values...);
  return std::move(stream).str();
}

// For what may be too large for memory.
class BlobEncoder {
 public:
  template <typename... Values>
  void operator()(const Values&... values) {
    encoder_(values...);
  }

  Blob finish() && { return std::move(writer_).finish(); }

 private:
  BlobWriter writer_;
  std::ostream stream_{&writer_};
  Encoder encoder_{stream_};
};

template <typename... Values>
Blob encode_large(const Values&... values) {
  BlobEncoder encoder;
  encoder(values...);
  return std::move(encoder).finish();
}

// A Blob is stored as a string is.
inline void save(Encoder& encoder, const Blob& blob) {
  encoder(uint64_t{blob.size()}, cereal::binary_data(blob.bytes().data(), blob.size()));
}

inline void load(Decoder& decoder, Blob& blob) {
  uint64_t left = 0;
  decoder(left);
  BlobWriter writer;
  for (std::string piece; left > 0; left -= piece.size()) {
    piece.resize(std::min<uint64_t>(left, BlobWriter::kPieceBytes));
    decoder(cereal::binary_data(piece.data(), piece.size()));
    writer.append(piece);
  }
  blob = std::move(writer).finish();
}

// Reads bytes where they lie.
class ByteReader : private std::streambuf {
 public:
  explicit ByteReader(std::string_view bytes) {
    char* start = const_cast<char*>(bytes.data());
    setg(start, start, start + bytes.size());
  }

  template <typename... Values>
  void operator()(Values&... values) {
    decoder_(values...);
  }

 private:
  std::istream stream_{this};
  Decoder decoder_{stream_};
};

// `bytes` must begin with what encode() gave for the same types.
template <typename... Values>
void decode(std::string_view bytes, Values&... values) {
  ByteReader read(bytes);
  read(values...);
}

template <typename Value>
Value decoded(std::string_view bytes) {
  Value value;
  decode(bytes, value);
  return value;
}

}  // namespace wring
