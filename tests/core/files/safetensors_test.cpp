#include "core/files/huggingface/safetensors.h"

#include <gmock/gmock.h>

#include "core/base/error.h"
#include "core/base/random.h"

namespace wring::huggingface {
namespace {

std::string with_header(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

struct SeededFile {
  std::string bytes;
  std::map<std::string, std::pair<Shape, std::string>> tensors;
};

// Scalars and empty tensors are among them, and their order in the data is not that of their names.
SeededFile seeded_file(uint64_t seed) {
  uint64_t draws = 0;
  const auto below = [&](uint64_t count) { return random_bits(seed, draws++) % count; };
  const std::vector<std::pair<std::string, int64_t>> types{
      {"F64", 8}, {"F32", 4}, {"BF16", 2}, {"F8_E4M3", 1}, {"I64", 8}};
  SeededFile file;
  std::string header = R"({"__metadata__": {"format": "[\"{"})";
  std::string data;
  for (uint64_t left = below(6); left > 0; --left) {
    const auto& [type, size] = types[below(types.size())];
    Shape shape(below(4));
    for (int64_t& axis : shape) axis = static_cast<int64_t>(below(4));
    std::string values(element_count(shape) * size, '\0');
    for (char& byte : values) byte = static_cast<char>(below(256));
    const std::string name = fmt::format("{}.{}", below(100), left);
    header += fmt::format(R"(, "{}": {{"dtype": "{}", "shape": {}, "data_offsets": [{}, {}]}})",
                          name, type, to_string(shape), data.size(), data.size() + values.size());
    data += values;
    file.tensors[name] = {shape, values};
  }
  file.bytes = with_header(header + "}" + std::string(below(8), ' '), data);
  return file;
}

TEST(Safetensors, GivesBackEveryTensor) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const SeededFile file = seeded_file(seed);
    decltype(file.tensors) read;
    for (const auto& [name, tensor] : parse_safetensors(file.bytes, nullptr)) {
      read[name] = {tensor.shape, std::string(tensor.bytes)};
    }
    EXPECT_EQ(read, file.tensors) << seed;
  }
}

TEST(Safetensors, RefusesAFileOfAnyOtherLength) {
  for (uint64_t seed = 0; seed < 5; ++seed) {
    const std::string bytes = seeded_file(seed).bytes;
    EXPECT_THROW(parse_safetensors(bytes + "x", nullptr), InputError);
    for (size_t length = 0; length < bytes.size(); ++length) {
      EXPECT_THROW(parse_safetensors(bytes.substr(0, length), nullptr), InputError);
    }
  }
}

TEST(Safetensors, ADamagedFileIsRefusedOrStillFitsItsShapes) {
  int refused = 0;
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    std::string bytes = seeded_file(seed % 50).bytes;
    bytes[random_bits(seed, 1000) % bytes.size()] = "0179-.e,[]\"\xff"[seed % 12];
    try {
      for (const auto& [name, stored] : parse_safetensors(bytes, nullptr)) {
        EXPECT_LE(stored.bytes.data() + stored.bytes.size(), bytes.data() + bytes.size());
        EXPECT_EQ(floats_of(stored).shape(), stored.shape);
      }
    } catch (const InputError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 500);
}

TEST(Safetensors, RefusesSizesAndPlacesThatCannotBe) {
  const auto entry = [](const char* name, const char* shape, const char* span) {
    return fmt::format(R"("{}": {{"dtype": "F32", "shape": {}, "data_offsets": {}}})", name, shape,
                       span);
  };
  const std::string first = entry("a", "[2]", "[0, 8]") + ", ";
  const auto parse = [&](const std::string& second) {
    return parse_safetensors(with_header("{" + first + second + "}", "12345678"), nullptr).size();
  };
  EXPECT_EQ(parse(entry("b", "[0]", "[8, 8]")), 2);
  for (const std::string& second :
       {entry("b", "[1]", "[4, 8]"), entry("b", "[4294967296, 4294967296]", "[8, 8]"),
        entry("b", "[0, 4294967296, 4294967296]", "[8, 8]"), entry("b", "[-1]", "[8, 4]"),
        entry("b", "[0]", "[9, 9]"), entry("a", "[1]", "[0, 4]")}) {
    EXPECT_THROW(parse(second), InputError) << second;
  }
}

}  // namespace
}  // namespace wring::huggingface
