#include "worker/padding.h"

#include <gtest/gtest.h>

#include "core/graph/onnx.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

Tensor flags(const Shape& shape, const std::vector<uint8_t>& values) {
  return cast(Tensor::of(shape, values), DType::kBool);
}

// Two sentences, of two tokens and of one, padded to three.
Padding sentences() {
  return Padding({.samples = 2, .rows = 2, .mask = flags({2, 3}, {1, 1, 0, 1, 0, 0})});
}

// "SHAPE FLAGS", or "all".
std::string show(const Tensor& valid) {
  if (!valid.defined()) return "all";
  std::string text = to_string(valid.shape()) + " ";
  for (const uint8_t flag : valid.to_vector<uint8_t>()) text += flag != 0 ? '1' : '0';
  return text;
}

TEST(Padding, FindsTheTokensInEachLayout) {
  const std::vector<std::pair<Shape, std::string>> cases = {
      {{2, 3}, "[2, 3] 110100"},
      {{2, 3, 8}, "[2, 3, 1] 110100"},
      {{3, 2, 8}, "[3, 2, 1] 111000"},
      {{3, 1, 2, 8}, "[3, 1, 2, 1] 111000"},
      {{6, 8}, "[6, 1] 110100"},
      {{2, 4, 3, 8}, "[2, 1, 3, 1] 110100"},
      {{2, 4, 8, 3}, "[2, 1, 1, 3] 110100"},
      {{2, 4, 3, 3}, "[2, 1, 3, 3] 110110000100000000"},
      {{2, 3, 3, 3}, "[2, 1, 3, 3] 110110000100000000"},
      {{4, 3, 8}, "[4, 3, 1] 110110100100"},
      {{4, 8, 3}, "[4, 1, 3] 110110100100"},
      {{4, 3, 3}, "[4, 3, 3] 110110000110110000100000000100000000"},
      {{2, 8, 3}, "[2, 1, 3] 110100"},
      {{1, 3, 8}, "[1, 3, 1] 110"},
      {{2, 8}, "all"},
      {{2, 0, 3}, "all"},
      {{}, "all"},
  };
  for (const auto& [shape, expected] : cases) {
    EXPECT_EQ(show(sentences().valid(shape)), expected) << to_string(shape);
  }
}

TEST(Padding, TypesSettleACoincidenceOfSizes) {
  const Model model = parse_onnx(R"(<ir_version: 8, opset_import: ["" : 17]>
    g (float[B, T, 3] x) => (float[B, 3, T] speech, float[B, 3] pooled, float[B, T, T] scores) {
      speech = Transpose<perm = [0, 2, 1]>(x)
      pooled = ReduceMean<axes = [1], keepdims = 0>(x)
      scores = MatMul(x, speech)
    })");
  const auto valid = [&](const std::string& tensor, const Shape& shape) {
    return show(sentences().valid(shape, axis_hints(model, tensor)));
  };
  EXPECT_EQ(valid("x", {2, 3, 3}), "[2, 3, 1] 110100");
  EXPECT_EQ(valid("speech", {2, 3, 3}), "[2, 1, 3] 110100");
  EXPECT_EQ(valid("pooled", {2, 3}), "all");
  EXPECT_EQ(valid("scores", {2, 3, 3}), "[2, 3, 3] 110110000100000000");
  EXPECT_EQ(valid("unknown", {2, 3, 3}), "[2, 3, 1] 110100");
}

TEST(Padding, AMaskWithNoPaddingCostsNothing) {
  const Padding padding({.samples = 2, .rows = 2, .mask = full({2, 3}, 1, DType::kBool)});
  EXPECT_EQ(show(padding.valid({2, 3, 8})), "all");
}

TEST(Padding, RepeatedRowsArePadding) {
  const Padding padding({.samples = 1, .rows = 2});
  EXPECT_EQ(show(padding.valid({2, 8})), "[2, 1] 10");
  EXPECT_EQ(show(padding.valid({4, 2, 8})), "[2, 1] 10");
  EXPECT_EQ(show(padding.valid({6, 2})), "[6, 1] 111000");
  EXPECT_EQ(show(padding.valid({1, 8})), "all");
  EXPECT_EQ(padding.without_repeats(full({6, 8}, 0, DType::kFloat32)).shape(), (Shape{3, 8}));

  const Padding masked({.samples = 1, .rows = 2, .mask = flags({2, 3}, {1, 1, 0, 1, 1, 0})});
  EXPECT_EQ(show(masked.valid({2, 3, 8})), "[2, 3, 1] 110000");
  EXPECT_EQ(show(masked.valid({2, 8})), "[2, 1] 10");
  EXPECT_EQ(show(masked.without_repeats().valid({1, 3, 8})), "[1, 3, 1] 110");
}

TEST(Padding, MasksOfImagesAndOfWholeSamples) {
  const Padding image({.samples = 1, .rows = 1, .mask = flags({1, 1, 2, 3}, {1, 1, 0, 1, 1, 0})});
  EXPECT_EQ(show(image.valid({1, 8, 2, 3})), "[1, 1, 2, 3] 110110");
  EXPECT_EQ(show(image.valid({1, 2, 3, 8})), "[1, 2, 3, 1] 110110");
  EXPECT_EQ(show(image.valid({1, 8, 1, 1})), "all");
  const Padding samples({.samples = 3, .rows = 3, .mask = flags({3}, {1, 0, 1})});
  EXPECT_EQ(show(samples.valid({3, 8})), "[3, 1] 101");
}

}  // namespace
}  // namespace wring
