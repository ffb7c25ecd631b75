#include "core/base/blob.h"

#include <gtest/gtest.h>

#include <random>

#include "core/base/encoding.h"

namespace wring {
namespace {

std::string random_bytes(size_t count) {
  std::mt19937 engine(count);
  std::string bytes(count, 0);
  for (char& byte : bytes) byte = static_cast<char>(engine());
  return bytes;
}

// Checkpoints of the first release hold strings where there are now blobs.
TEST(Blob, IsEncodedAsAStringAtAnySize) {
  constexpr size_t kPiece = BlobWriter::kPieceBytes;
  for (const size_t size : {size_t{0}, size_t{5}, kPiece - 8, kPiece, 2 * kPiece + 3}) {
    const std::string bytes = random_bytes(size);
    const std::string expected = encode(bytes, 7);
    EXPECT_TRUE(encode_large(Blob(bytes), 7).bytes() == expected) << size;
    Blob blob;
    int after = 0;
    decode(expected, blob, after);
    EXPECT_TRUE(blob.bytes() == bytes) << size;
    EXPECT_EQ(after, 7);
  }
}

}  // namespace
}  // namespace wring
