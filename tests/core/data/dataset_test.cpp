#include "core/data/dataset.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>
#include <future>

#include "core/base/error.h"
#include "core/base/mapped_file.h"
#include "core/base/random.h"
#include "core/data/array_file.h"
#include "core/data/image_files.h"
#include "core/data/npz.h"
#include "core/data/source.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;

auto random_sequence(uint64_t seed) {
  return [seed, counter = uint64_t{0}]() mutable { return random_bits(seed, counter++); };
}

std::string from_hex(std::string_view digits) {
  std::string bytes;
  for (size_t at = 0; at < digits.size(); at += 2) {
    bytes += static_cast<char>(std::stoi(std::string(digits.substr(at, 2)), nullptr, 16));
  }
  return bytes;
}

// Small files from other writers: Pillow, Python's gzip and numpy.savez_compressed.
constexpr std::string_view kJpeg =
    "ffd8ffe000104a46494600010100000100010000ffdb0043001b12141714111b1716171e1c1b2028422b28252528"
    "513a3d3042605565645f555d5b6a7899816a7190735b5d85b586909ea3abadab6780bcc9baa6c799a8aba4ffc000"
    "0b080004000601011100ffc40014000100000000000000000000000000000003ffc4001910000105000000000000"
    "00000000000000000304051233ffda0008010100003f006422dad733ffd9";
constexpr std::string_view kPng =
    "89504e470d0a1a0a0000000d4948445200000006000000040800000000886f119f0000001849444154789c6364e0"
    "e4e4e4e46434e3e4e4e4e46441a100125901614bcc37f70000000049454e44ae426082";
constexpr std::string_view kWebp =
    "524946466200000057454250565038580a000000080000000300000100005650384c210000002f034000003f2016"
    "4c76e78f1cc4288cc2fc27b6432040c616b468d122a2ff810d00455849461a0000004d4d002a0000000800010112"
    "0003000000010006000000000000";
constexpr std::string_view kBmp =
    "424d4a0000000000000042000000280000000400000002000000010008000000000008000000c40e0000c40e0000"
    "03000000030000003c3c3c00232323000a0a0a000100000002020201";
constexpr std::string_view kTiff =
    "49492a00080000000900000104000100000004000000010104000100000002000000020103000100000008000000"
    "03010300010000000100000006010300010000000100000011010400010000007a00000016010400010000000200"
    "00001701040001000000080000001c010300010000000100000000000000000a141e28323c46";
constexpr std::string_view kGzippedIdx =
    "1f8b08000000000002036360e06066606060046226104e4c4a4e01006bde780e14000000";
constexpr std::string_view kCompressedNpz =
    "504b03042d00000008000000210091f4e7dbffffffffffffffff05001400782e6e70790100100090000000000000"
    "0050000000000000009bec17ea1b10c9c850c650ad9e925a9c5ca46ea5a06e9366a2aea3a09e965f54529498179f"
    "5f94920a12774bcc294e058a17672416a402f91a463a0a469a3a0ab50a64032e063068b007120e40e40000504b01"
    "022d032d00000008000000210091f4e7db5000000090000000050000000000000000000000800100000000782e6e"
    "7079504b0506000000000100010033000000870000000000";

class DatasetTest : public testing::Test {
 protected:
  void SetUp() override { fs::create_directories(folder_); }
  void TearDown() override { fs::remove_all(folder_); }

  fs::path write(const std::string& name, std::string_view bytes) const {
    std::ofstream(folder_ / name, std::ios::binary) << bytes;
    return folder_ / name;
  }

  fs::path write(const NamedTensors& arrays) const {
    write_npz(folder_ / "data.npz", arrays);
    return folder_ / "data.npz";
  }

  // Sample i is [2i, 2i + 1], with the label i.
  fs::path write_counting(int64_t samples) const {
    return write({{"x", reshape(iota(samples * 2), {samples, 2})}, {"labels", iota(samples)}});
  }

  static std::vector<int64_t> all_labels(const Dataset& dataset) {
    std::vector<int64_t> labels;
    for (int64_t batch = 0; batch < dataset.batch_count(); ++batch) {
      const auto part = dataset.read_labels(batch).at("labels").to_vector<int64_t>();
      labels.insert(labels.end(), part.begin(), part.end());
    }
    return labels;
  }

  struct Sample {
    std::string name;
    std::string bytes;
  };

  std::vector<Sample> one_file_of_each_format() const {
    const std::string idx = "\0\0\x08\x03\0\0\0\1\0\0\0\2\0\0\0\2abcd"s;
    return {{"a.npy", make_npy_header(DType::kUInt8, {2, 2}) + "abcd"},
            {"a.npz", std::string(MappedFile(write_counting(2)).bytes())},
            {"compressed.npz", from_hex(kCompressedNpz)},
            {"a-idx3-ubyte", idx},
            {"a-idx3-ubyte.gz", from_hex(kGzippedIdx)},
            {"a.jpg", from_hex(kJpeg)},
            {"a.png", from_hex(kPng)},
            {"a.webp", from_hex(kWebp)},
            {"a.bmp", from_hex(kBmp)},
            {"a.tif", from_hex(kTiff)}};
  }

  void read_all(const std::string& name, std::string_view bytes) const {
    fs::path path = write(name, bytes);
    if (has_image_extension(name)) path = write("list.txt", name);
    const auto dataset = open_dataset({.path = path}, {{"x", DType::kFloat32, std::nullopt}});
    for (int64_t batch = 0; batch < dataset->batch_count(); ++batch) dataset->read(batch);
  }

  const fs::path folder_ = fs::path(testing::TempDir()) / fmt::format("wring-data-{}", getpid());
  const std::vector<InputSpec> pairs_ = {{"x", DType::kFloat32, Shape{-1, 2}}};
};

TEST_F(DatasetTest, BatchesPartitionTheSamples) {
  auto random = random_sequence(1);
  for (int trial = 0; trial < 200; ++trial) {
    const int64_t count = 1 + random() % 30;
    const int64_t size = 1 + random() % 12;
    const int64_t limit = 1 + random() % 40;
    const bool fixed = random() % 2 == 0;
    const auto dataset =
        open_dataset({.path = write_counting(count), .batch_size = size, .limit = limit, .seed = 7},
                     {{"x", DType::kFloat32, Shape{fixed ? size : -1, 2}}});

    std::vector<int64_t> seen;
    for (int64_t index = 0; index < dataset->batch_count(); ++index) {
      const Batch batch = dataset->read(index);
      ASSERT_EQ(batch.index, index);
      ASSERT_EQ(batch.first_sample, std::ssize(seen));
      ASSERT_EQ(batch.samples, std::min(size, dataset->sample_count() - batch.first_sample));
      ASSERT_EQ(batch.rows, fixed ? size : batch.samples);
      const auto labels = batch.labels.at("labels").to_vector<int64_t>();
      const auto values = batch.inputs.at("x").to_vector<float>();
      ASSERT_EQ(std::ssize(labels), batch.samples);
      ASSERT_EQ(std::ssize(values), batch.rows * 2);
      for (int64_t row = 0; row < batch.rows; ++row) {
        ASSERT_EQ(values[row * 2], labels[std::min(row, batch.samples - 1)] * 2);
      }
      seen.insert(seen.end(), labels.begin(), labels.end());
    }
    ASSERT_EQ(std::ssize(seen), std::min(count, limit));
    ASSERT_EQ(std::ranges::adjacent_find(seen, std::greater_equal()), seen.end());
    ASSERT_THAT(dataset->locate_label(0), testing::EndsWith(fmt::format("labels[{}]", seen[0])));
  }
}

TEST_F(DatasetTest, LimitDependsOnTheSeedAndNotOnTheBatchSize) {
  const fs::path path = write_counting(100);
  const auto chosen = [&](int64_t batch_size, int64_t limit, uint64_t seed) {
    return all_labels(*open_dataset(
        {.path = path, .batch_size = batch_size, .limit = limit, .seed = seed}, pairs_));
  };
  EXPECT_EQ(chosen(3, 10, 0), chosen(7, 10, 0));
  EXPECT_NE(chosen(3, 10, 0), chosen(3, 10, 1));
  EXPECT_TRUE(std::ranges::includes(chosen(3, 20, 0), chosen(3, 10, 0)));
}

TEST_F(DatasetTest, SkipLeavesOutWhatALimitChooses) {
  const fs::path path = write_counting(100);
  const auto chosen = [&](std::optional<int64_t> limit, int64_t skip) {
    return all_labels(*open_dataset({.path = path, .limit = limit, .skip = skip}, pairs_));
  };
  const auto with_first = [&](const std::vector<int64_t>& rest) {
    std::vector<int64_t> both;
    std::ranges::merge(chosen(10, 0), rest, std::back_inserter(both));
    return both;
  };
  EXPECT_EQ(with_first(chosen(20, 10)), chosen(30, 0));
  EXPECT_EQ(with_first(chosen(std::nullopt, 10)), chosen(std::nullopt, 0));
  EXPECT_THROW(chosen(5, 100), InputError);
}

TEST(Draw, FavoursNoPosition) {
  std::vector<int> times(10);
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    for (const int64_t number : draw(10, 3, seed)) ++times[number];
  }
  // The standard deviation is 20.
  for (const int count : times) EXPECT_NEAR(count, 600, 80);
}

TEST_F(DatasetTest, DefaultBatchSizeFollowsTheSizeOfASample) {
  const auto default_size = [&](const Shape& shape, DType dtype) {
    const fs::path path = write({{"x", full(shape, 0, DType::kInt8)}});
    return open_dataset({.path = path}, {{"x", dtype, std::nullopt}})->batch_size();
  };
  EXPECT_EQ(default_size({9, 3, 224, 224}, DType::kFloat32), 4);
  EXPECT_EQ(default_size({2, 3, 640, 640}, DType::kFloat32), 1);
  EXPECT_EQ(default_size({100, 1, 28, 28}, DType::kFloat32), 64);
  EXPECT_EQ(default_size({100, 128}, DType::kInt64), 8);
}

TEST_F(DatasetTest, ThreadsMayReadAtOnce) {
  write("a.jpg", from_hex(kJpeg));
  write("b.png", from_hex(kPng));
  const auto dataset = open_dataset({.path = write("list.txt", "a.jpg 0\nb.png 1\n")},
                                    {{"x", DType::kFloat32, Shape{-1, 3, 9, 9}}});
  const auto read = [&] { return dataset->read(0).inputs.at("x").to_vector<float>(); };
  std::vector<std::future<std::vector<float>>> results(8);
  for (auto& result : results) result = std::async(std::launch::async, read);
  const std::vector<float> expected = read();
  for (auto& result : results) EXPECT_EQ(result.get(), expected);
}

TEST_F(DatasetTest, ImagesAreChannelsLastInMemory) {
  write("a.png", from_hex(kPng));
  const auto dataset = open_dataset({.path = folder_}, {{"x", DType::kFloat32, Shape{2, 3, 4, 5}}});
  EXPECT_THAT(dataset->read(0).inputs.at("x").strides(), ElementsAre(60, 1, 15, 3));
}

TEST_F(DatasetTest, StoredMembersAreViewsOfTheArchive) {
  const fs::path path = write({{"a", iota(3)}, {"b", full({5000}, 1, DType::kUInt8)}});
  const FileBytes bytes = load_file(path);
  const Tensor values = ArrayFile(path, bytes).open("b").whole();
  const auto* start = static_cast<const char*>(values.address());
  EXPECT_TRUE(std::less()(bytes.view.data(), start) && std::less()(start, &bytes.view.back()));
}

TEST(Array, ReadsRowsInAnyOrderFromAnyLayout) {
  // [[1, 2], [3, 4], [5, 6]] as big-endian int16 in Fortran order.
  const std::string bytes = "\0\1\0\3\0\5\0\2\0\4\0\6"s;
  const Array array("a", {DType::kInt16, {3, 2}, true, true}, {nullptr, bytes});
  EXPECT_THAT(array.rows(Shape{2, 0, 2}).to_vector<int64_t>(), ElementsAre(5, 6, 1, 2, 5, 6));
  EXPECT_THAT(array.whole().to_vector<int64_t>(), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_F(DatasetTest, NpzKeepsShapesTypesAndValues) {
  const NamedTensors arrays = {{"a/b:0", swap_axes(reshape(iota(6), {2, 3}), 0, 1)},
                               {"empty", Tensor::empty({0, 3}, DType::kFloat16)},
                               {"flag", Tensor::scalar(true)}};
  const NamedTensors read = read_npz(write(arrays));
  ASSERT_EQ(read.size(), arrays.size());
  for (const auto& [name, array] : arrays) {
    EXPECT_EQ(read.at(name).dtype(), array.dtype());
    EXPECT_EQ(read.at(name).shape(), array.shape());
    EXPECT_EQ(read.at(name).to_vector<double>(), array.to_vector<double>());
  }
  EXPECT_THROW(write_npz(folder_ / "missing" / "a.npz", arrays), InputError);
}

TEST_F(DatasetTest, EveryTruncationIsAnInputErrorThatNamesTheFile) {
  for (const auto& [name, bytes] : one_file_of_each_format()) {
    read_all(name, bytes);
    for (size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_THAT([&] { read_all(name, bytes.substr(0, size)); },
                  testing::ThrowsMessage<InputError>(HasSubstr(name)))
          << name << " cut to " << size;
    }
  }
}

TEST_F(DatasetTest, AChangedByteGivesDataOrAnInputError) {
  auto random = random_sequence(2);
  for (const auto& [name, bytes] : one_file_of_each_format()) {
    for (int trial = 0; trial < 150; ++trial) {
      std::string changed = bytes;
      changed[random() % changed.size()] = static_cast<char>(random());
      try {
        read_all(name, changed);
      } catch (const InputError& error) {
        EXPECT_THAT(error.what(), HasSubstr(name));
      }
    }
  }
}

TEST_F(DatasetTest, AHugeShapeIsRefusedBeforeAnythingIsAllocated) {
  for (const Shape& shape : {Shape{1L << 40, 2}, Shape{1L << 62, 4}, Shape{1L << 62, 4, 0}}) {
    EXPECT_THROW(read_all("a.npy", make_npy_header(DType::kFloat32, shape)), InputError);
  }
}

}  // namespace
}  // namespace wring
