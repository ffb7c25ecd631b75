#include <gmock/gmock.h>

#include <sstream>

#include "core/base/error.h"
#include "core/base/random.h"
#include "core/files/gguf/container.h"

namespace wring::gguf {
namespace {

struct SeededContainer {
  Metadata metadata;
  std::vector<OutgoingTensor> tensors;
  std::vector<std::string> contents;
  std::string bytes;
};

SeededContainer seeded_container(uint64_t seed) {
  uint64_t draws = 0;
  const auto below = [&](uint64_t count) {
    return static_cast<int64_t>(random_bits(seed, draws++) % count);
  };
  const auto letters = [&](int64_t count) {
    std::string text(count, '\0');
    for (char& letter : text) letter = static_cast<char>(below(256));
    return text;
  };
  SeededContainer file;
  const std::vector<Value> values{Value::count(below(1000)),
                                  Value::real(0.25),
                                  Value::flag(true),
                                  Value::text(letters(below(9))),
                                  Value::list(std::vector(below(3), letters(below(4)))),
                                  Value::list(std::vector<float>(below(3), 1)),
                                  Value::list(std::vector<int32_t>(below(3), -1))};
  for (int64_t left = below(6); left > 0; --left) file.metadata[letters(3)] = values[below(7)];
  for (int64_t left = 1 + below(3); left > 0; --left) {
    const TensorFormat& format = tensor_formats()[below(tensor_formats().size())];
    Shape shape(1 + below(4));
    for (int64_t& size : shape) size = 1 + below(3);
    shape.back() *= format.block;
    const std::string content = file.contents.emplace_back(letters(format.bytes_of(shape)));
    file.tensors.push_back({{std::to_string(left), &format, shape}, [content](const auto& sink) {
                              sink(content.substr(0, 1));
                              sink(content.substr(1));
                            }});
  }
  std::ostringstream out;
  write_container(out, file.metadata, file.tensors);
  file.bytes = out.str();
  return file;
}

TEST(Gguf, ReadsWhatItWroteInEveryType) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const SeededContainer file = seeded_container(seed);
    const Container read = parse_container(file.bytes);
    EXPECT_EQ(read.metadata, file.metadata);
    ASSERT_EQ(read.tensors.size(), file.tensors.size());
    for (size_t at = 0; at < read.tensors.size(); ++at) {
      const IncomingTensor& tensor = read.tensors[at];
      const OutgoingTensor& given = file.tensors[at];
      EXPECT_EQ(std::tie(tensor.name, tensor.format, tensor.shape),
                std::tie(given.name, given.format, given.shape));
      EXPECT_EQ(tensor.bytes, file.contents[at]);
      EXPECT_EQ((tensor.bytes.data() - file.bytes.data()) % kUsualAlignment, 0);
    }
  }
}

TEST(Gguf, RefusesAFileThatIsCutShort) {
  for (uint64_t seed = 0; seed < 5; ++seed) {
    const std::string bytes = seeded_container(seed).bytes;
    const std::string_view last = parse_container(bytes).tensors.back().bytes;
    for (size_t length = 0; bytes.data() + length < last.data() + last.size(); ++length) {
      EXPECT_THROW(parse_container(bytes.substr(0, length)), InputError);
    }
  }
}

TEST(Gguf, ADamagedFileIsRefusedOrStillFitsItsShapes) {
  int refused = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    std::string bytes = seeded_container(seed % 50).bytes;
    const size_t header = parse_container(bytes).tensors.front().bytes.data() - bytes.data();
    bytes[random_bits(seed, 1000) % header] = "\0\1\x09\x7f\xff"[seed % 5];
    try {
      for (const IncomingTensor& tensor : parse_container(bytes).tensors) {
        EXPECT_EQ(std::ssize(tensor.bytes), tensor.format->bytes_of(tensor.shape));
        EXPECT_LE(tensor.bytes.data() + tensor.bytes.size(), bytes.data() + bytes.size());
      }
    } catch (const InputError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 500);
}

TEST(Gguf, SizesAPackedTypeByItsBlocks) {
  const TensorFormat packed{2, "Q4_0", 32, 18};
  EXPECT_EQ(packed.bytes_of({3, 64}), 108);
  EXPECT_THROW(packed.bytes_of({64, 3}), InputError);
  std::ostringstream out;
  EXPECT_THROW(
      write_container(out, {}, {{{"a", &packed, {32}}, [](const auto& sink) { sink("1"); }}}),
      Error);
}

}  // namespace
}  // namespace wring::gguf
