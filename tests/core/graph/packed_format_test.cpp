#include "core/graph/packed/packed_format.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "core/base/error.h"
#include "core/graph/packed/codebook.h"
#include "core/tensor/layout.h"
#include "tests/support/devices.h"

namespace wring {
namespace {

Tensor random_blocks(const PackedFormat& format, int64_t rows, int64_t blocks) {
  std::mt19937 engine(format.block_bytes);
  std::vector<uint8_t> bytes(rows * blocks * format.block_bytes);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(engine());
  return reshape(Tensor::of(bytes), {rows, -1});
}

bool are_same(float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }

TEST(PackedFormats, AnyBytesUnpackAndPackToTheSameWeights) {
  for (const PackedFormat& format : packed_formats()) {
    const Tensor bytes = random_blocks(format, 16, 1024 / format.scheme.block);
    const auto before = format.decode(bytes).to_vector<float>();
    const auto after = format.decode(format.pack(format.unpack(bytes))).to_vector<float>();
    EXPECT_TRUE(std::ranges::equal(before, after, are_same)) << format.name;
  }
}

class Decoding : public test::DeviceTest {};
WRING_TEST_ON_DEVICES(Decoding);

TEST_P(Decoding, GivesTheHostsWeightsForAnyBytes) {
  for (const PackedFormat& format : packed_formats()) {
    const Tensor bytes = random_blocks(format, 5, 512 / format.scheme.block);
    for (const DType type : {DType::kFloat32, DType::kBFloat16}) {
      const Tensor decoded = format.decode(to_device(bytes, device()), type);
      EXPECT_EQ(&decoded.device(), &device());
      EXPECT_TRUE(std::ranges::equal(decoded.to_vector<float>(),
                                     format.decode(bytes, type).to_vector<float>(), are_same))
          << format.name;
    }
  }
}

// A bit that two fields claimed, or none, would break this.
TEST(PackedFormats, EveryBitOfABlockIsKept) {
  for (const PackedFormat& format : packed_formats()) {
    const int64_t bits = 8 * format.block_bytes;
    std::vector<uint8_t> bytes(bits * format.block_bytes);
    for (int64_t bit = 0; bit < bits; ++bit)
      bytes[bit * format.block_bytes + bit / 8] = 1 << bit % 8;
    const Tensor again = format.pack(format.unpack(reshape(Tensor::of(bytes), {bits, -1})));
    EXPECT_TRUE(again.to_vector<uint8_t>() == bytes) << format.name;
  }
}

TEST(PackedFormats, CodesThatACodebookLacksAreRefused) {
  for (const PackedFormat& format : packed_formats()) {
    const Codebook* codebook = format.scheme.codebook;
    if (codebook == nullptr) continue;
    BlockCodes coded = format.unpack(random_blocks(format, 1, 1));
    const auto codes = coded.codes.mutable_values<uint8_t>();
    codes[0] ^= 1U;
    if (codebook->has_even_signs()) {
      EXPECT_THROW(format.pack(coded), Error) << format.name;
    }
    codes[1] ^= 1U;
    EXPECT_NO_THROW(format.pack(coded)) << format.name;
    int refused = 0;
    for (size_t code = 0; code < format.scheme.levels.size(); code += 2) {
      std::ranges::fill(codes, code);
      try {
        EXPECT_EQ(format.unpack(format.pack(coded)).codes.values<uint8_t>()[0], code);
      } catch (const Error&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 0) << format.name;
  }
}

}  // namespace
}  // namespace wring
