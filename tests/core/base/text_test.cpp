#include "core/base/text.h"

#include <gtest/gtest.h>

namespace wring {
namespace {

TEST(Glob, StarCrossesSlashes) {
  EXPECT_TRUE(matches_glob("/layer4/*", "/layer4/layer4.0/conv1/Conv"));
  EXPECT_TRUE(matches_glob("*conv?/*", "/layer4/layer4.0/conv1/Conv"));
  EXPECT_TRUE(matches_glob("**", ""));
  EXPECT_FALSE(matches_glob("/layer4", "/layer4/Conv"));
  EXPECT_FALSE(matches_glob("*a*b", "xaxbx"));
}

TEST(Glob, BracketsAreLiteral) {
  EXPECT_TRUE(matches_glob("block[0]/*", "block[0]/Conv"));
  EXPECT_FALSE(matches_glob("block[0]/*", "block0/Conv"));
}

TEST(Suggest, FindsTyposAndAbbreviations) {
  const std::vector<std::string> keys{"model", "calibration", "weight_bits", "eval"};
  EXPECT_EQ(closest_word("modle", keys), "model");
  EXPECT_EQ(closest_word("Weight-Bits", keys), "weight_bits");
  EXPECT_EQ(closest_word("calib", keys), "calibration");
  EXPECT_EQ(closest_word("evaluation", keys), "eval");
  EXPECT_EQ(suggest("zebra", keys), "choose from: model, calibration, weight_bits, eval");
}

TEST(Join, CountsWhatItLeavesOut) { EXPECT_EQ(join({"a", "b", "c", "d"}, 2), "a, b and 2 more"); }

}  // namespace
}  // namespace wring
