#include "core/graph/number_format.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>

#include "core/base/error.h"
#include "core/graph/index.h"
#include "core/graph/number_formats/logarithmic.h"
#include "core/graph/number_formats/small_floats.h"
#include "core/graph/quantizer.h"
#include "core/graph/row_rounding.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int kFormatTrials = 20;

// Rows of any length and size, with outliers, zeros, and one that is all zero.
Tensor awkward_rows(uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto columns = static_cast<int64_t>(1 + random() % 40);
  const double size = std::pow(10.0, std::uniform_real_distribution<>(-6, 3)(random));
  std::vector<float> values(5 * columns);
  for (size_t at = columns; at < values.size(); ++at) {
    const double value = size * std::student_t_distribution<>(3)(random);
    values[at] = random() % 8 == 0 ? 0 : static_cast<float>(value);
  }
  return Tensor::of({5, columns}, values);
}

// The row, with a codebook that suits `values` if the tensor stores one.
NumberFormat suited_to(const NumberFormat& row, const Tensor& values) {
  if (row.codebook.empty()) return row;
  const auto top = nearest_levels(reduce(ReduceOp::kAbsMax, values, {0, 1})).item<int64_t>();
  std::vector<float> magnitudes{0};
  for (int64_t level = top - 126; level <= top; ++level) {
    magnitudes.push_back(magnitude_of_level(level));
  }
  return logarithmic_format(magnitudes);
}

std::vector<float> row_errors(const NumberFormat& format, const Tensor& values) {
  const Tensor errors = format.round(values, format.fit(values, {1})) - values;
  return reduce(ReduceOp::kSum, errors * errors, {1}).to_vector<float>();
}

class EveryWholeFormat : public testing::TestWithParam<std::string> {
 protected:
  static const NumberFormat& row() { return find_number_format(GetParam()); }
};

TEST_P(EveryWholeFormat, RoundsToItsCodesAndKeepsZero) {
  for (int seed = 0; seed < kFormatTrials; ++seed) {
    const Tensor values = awkward_rows(seed);
    const NumberFormat format = suited_to(row(), values);
    const Grids grids = format.fit(values, {1});
    const Tensor codes = format.encode(values, grids);
    const Tensor rounded = format.round(values, grids);
    ASSERT_EQ(format.decode(codes, grids).to_vector<float>(), rounded.to_vector<float>());
    ASSERT_EQ(format.round(rounded, grids).to_vector<float>(), rounded.to_vector<float>());
    for (const float code : codes.to_vector<float>()) {
      ASSERT_EQ(code, std::round(code));
      ASSERT_TRUE(code >= format.codes.lowest && code <= format.codes.highest) << code;
    }

    // Half a step on a grid; less than half an eighth of an octave in a codebook.
    const Tensor magnitudes = map(MapOp::kAbs, values);
    const Tensor allowed = format.has_scales ? broadcast_to(grids.scale * 0.51, values.shape())
                                             : magnitudes * 0.045 + format.codebook[1];
    const std::vector<float> given = values.to_vector<float>();
    const std::vector<float> results = rounded.to_vector<float>();
    const std::vector<float> limits = allowed.to_vector<float>();
    for (size_t at = 0; at < given.size(); ++at) {
      ASSERT_LE(std::abs(results[at] - given[at]), given[at] == 0 ? 0 : limits[at]) << seed;
    }
  }
}

TEST_P(EveryWholeFormat, UnpacksWhatItPackedInAboutItsBits) {
  for (int seed = 0; seed < kFormatTrials; ++seed) {
    const Tensor values = awkward_rows(seed);
    const NumberFormat format = suited_to(row(), values);
    const Tensor codes = format.encode(values, format.fit(values, {1}));
    const Tensor packed = format.pack(codes);
    ASSERT_EQ(packed.dtype(), format.packed_type());
    ASSERT_EQ(packed.shape(), format.packed_shape(values.shape()));
    ASSERT_EQ(format.unpack(packed, values.shape()).to_vector<float>(), codes.to_vector<float>());
  }
  const Shape large{1024, 4096};
  const double bits = 8.0 * static_cast<double>(row().stored_bytes(large)) / (1024 * 4096);
  EXPECT_GT(bits, row().bits);
  EXPECT_LT(bits, row().bits + 1);
}

TEST_P(EveryWholeFormat, LosesNothingByTryingToClip) {
  for (int seed = 0; seed < kFormatTrials; ++seed) {
    const Tensor values = awkward_rows(seed);
    NumberFormat format = suited_to(row(), values);
    const std::vector<float> whole = row_errors(format, values);
    format.clips = true;
    const std::vector<float> clipped = row_errors(format, values);
    // A scale that moves by its last bit moves each value by as much.
    const std::vector<float> slack =
        reduce(ReduceOp::kSum, values * values * 1e-10, {1}).to_vector<float>();
    for (size_t at = 0; at < whole.size(); ++at) {
      ASSERT_LE(clipped[at], whole[at] * 1.001 + slack[at]) << seed;
    }
  }
}

TEST_P(EveryWholeFormat, RoundsAlikeOnceItIsInAGraph) {
  const Tensor values = awkward_rows(1);
  const NumberFormat format = suited_to(row(), values);
  const Grids grids = format.fit(values, {1});
  Tensor stored;
  if (format.has_scales) {
    Graph graph{.inputs = {"x"}, .outputs = {"y"}};
    NameMaker names(graph);
    add_quantizer(graph, names, "x", "y",
                  {.scale = reshape(grids.scale, {-1}),
                   .zero_point = reshape(grids.zero_point, {-1}),
                   .codes = format.codes,
                   .format = format.name});
    const Quantizer found = find_quantizer(GraphIndex(graph), "y").value();
    EXPECT_EQ(format_of(found).packed_type(), format.packed_type());
    stored = quantized_values(values, found);
  } else {
    const TableQuantizer found = row_rounding_of(row_rounding_node("n", "x", "y", {format}));
    stored = found.format.round(values, found.grids(values));
  }
  EXPECT_EQ(stored.to_vector<float>(), format.round(values, grids).to_vector<float>());
}

std::vector<std::string> format_names() {
  std::vector<std::string> names;
  for (const NumberFormat& format : number_formats()) {
    if (!format.is_small_float()) names.push_back(format.name);
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(Table, EveryWholeFormat, testing::ValuesIn(format_names()),
                         [](const auto& row) { return row.param; });

TEST(NumberFormat, SmallFloatsMissByAShareOfTheValueOrOfItsBlock) {
  for (int seed = 0; seed < kFormatTrials; ++seed) {
    const Tensor rows = awkward_rows(seed);
    const Tensor values = pad(rows, {0, 0}, {0, 48 - rows.dim(1)}, Tensor::scalar(0.0F));
    const Tensor blocks = reshape(values, {-1, kNvfp4Block});
    const Tensor greatest = reduce(ReduceOp::kAbsMax, blocks, {0, 1});
    const std::map<std::string, Tensor> allowed{
        {kFp8, map(MapOp::kAbs, blocks) * (1.0 / 16)},
        {kNvfp4, reduce(ReduceOp::kAbsMax, blocks, {1}) * 0.18}};
    for (const auto& [name, limits] : allowed) {
      const NumberFormat& format = find_number_format(name);
      const Tensor rounded = format.round(values, format.fit(values, {0, 1}));
      const Tensor misses = map(MapOp::kAbs, reshape(rounded, blocks.shape()) - blocks);
      const Tensor excess = misses - limits - greatest * 1e-5;  // subnormal codes are coarser
      EXPECT_LE(reduce(ReduceOp::kMax, excess, {0, 1}).item<float>(), 0) << name << seed;
    }
  }
}

TEST(NumberFormat, ClipsAnOutlierThatMattersLittle) {
  std::vector<float> row(64, 0.5F);
  row[0] = 10;
  std::vector<float> importance(64, 1);
  importance[0] = 0;
  for (const char* name : {"int4", "uint4", "balanced4"}) {
    NumberFormat format = find_number_format(name);
    format.clips = true;
    const auto scale = [&](const Tensor& weighing) {
      return format.fit(Tensor::of(row), {0}, weighing).scale.item<float>();
    };
    EXPECT_LT(scale(Tensor::of(importance)), scale({})) << name;
  }
}

TEST(NumberFormat, CountsBlocksScalesAndZeroPoints) {
  NumberFormat format = find_number_format("uint4");
  format.block = 32;
  format.scale_type = DType::kFloat16;
  EXPECT_EQ(format.stored_bytes({10, 64}), 320 + 40 + 10);
  EXPECT_THROW(find_number_format("int5"), InputError);
}

}  // namespace
}  // namespace wring
