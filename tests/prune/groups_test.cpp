#include "prune/groups.h"

#include <gmock/gmock.h>

#include "core/base/error.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/mask.h"
#include "core/graph/quantizer.h"
#include "core/tensor/layout.h"
#include "tests/core/runtime/models.h"

namespace wring {
namespace {

using test_models::noise;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

// Groups: "first" and "grouped", of 8 units in two runs each, and "last", which stays whole.
Model three_layers() {
  return test_models::parse(R"(
      (float[1, 3, 2, 2] x, float[8, 3, 1, 1] w_1, float[8] w_b, float[8, 4, 1, 1] w_2,
       float[5, 32] w_3) => (float[1, 5] y) {
        [first] a = Conv(x, w_1, w_b)
        [gate] b = Sigmoid(a)
        [grouped] c = Conv<group = 2>(b, w_2)
        [flatten] d = Flatten(c)
        [last] y = Gemm<transB = 1>(d, w_3)
      })");
}

KeptUnits some_units() { return {{0, 3, 5, 6}, {1, 7}, {0, 1, 2, 3, 4}}; }

void quantize(Model& model, const std::string& tensor, const Quantizer& quantizer) {
  NameMaker names(model.graph);
  redirect_inputs(model.graph, {{tensor, tensor + "_q"}});
  add_quantizer(model.graph, names, tensor, tensor + "_q", quantizer);
  sort_nodes(model.graph);
}

Quantizer per_channel(int64_t channels, int64_t axis) {
  return {.scale = noise({channels}, axis) * 0.04 + 0.05,
          .zero_point = cast(iota(channels), DType::kFloat32),
          .codes = {-128, 127},
          .axis = axis};
}

std::vector<float> output_of(const Model& model) {
  return Executor(model, host()).run({{"x", noise({1, 3, 2, 2}, 1)}})[0].to_vector<float>();
}

TEST(Groups, MembersSayWhereEachUnitLies) {
  Model model = three_layers();
  const ChannelGroups found = find_groups(model);
  ASSERT_EQ(found.groups.size(), 3);
  const Group& first = found.groups[0];
  EXPECT_EQ(first.granularity, 2);
  ASSERT_EQ(first.members.size(), 3);
  EXPECT_EQ(first.members[1].role, MemberRole::kBias);

  // Channel 5 is column 1 of the second block's four filters.
  const Tensor numbers = reshape(iota(32), {8, 4, 1, 1});
  EXPECT_THAT(slice(unit_rows(first.members[2], numbers), 0, 5, 1).to_vector<int64_t>(),
              ElementsAre(17, 21, 25, 29));
  EXPECT_THAT(kept_inputs(found, some_units()).at("last"), ElementsAre(4, 5, 6, 7, 28, 29, 30, 31));
  EXPECT_THAT(best_units(first, {1, 2, 0, 0, 9, 8, 8, 7}, 4), ElementsAre(0, 1, 4, 5));
}

TEST(Groups, AChoiceThatAGroupDoesNotAllowIsRefused) {
  Model model = three_layers();
  const ChannelGroups found = find_groups(model);
  for (const Shape& wrong : {Shape{}, Shape{0, 1}, Shape{0, 4, 5}, Shape{4, 0}, Shape{0, 8}}) {
    KeptUnits kept = some_units();
    kept[0] = wrong;
    EXPECT_THROW(cut(model, found, kept), Error) << to_string(wrong);
  }
  EXPECT_THROW(cut(model, found, {{0, 4}, {0, 4}, {0}}), Error);
}

TEST(Groups, QuantizersAreCutWithTheirChannels) {
  Model model = three_layers();
  quantize(model, "w_1", per_channel(8, 0));
  quantize(model, "b", per_channel(8, 1));
  quantize(model, "w_2", per_channel(8, 0));
  quantize(model, "w_3", per_channel(5, 0));
  const ChannelGroups found = find_groups(model);
  const Model smaller = cut(model, found, some_units());
  EXPECT_THAT(smaller.graph.constants.at("b_scale").shape(), ElementsAre(4));
  EXPECT_THAT(*known_shape(smaller, "w_2_q"), ElementsAre(2, 2, 1, 1));

  for (const auto& [name, mask] : unit_masks(model, found, some_units())) {
    model.graph.constants[name] = model.graph.constants[name] * mask;
  }
  EXPECT_THAT(output_of(smaller), Pointwise(FloatNear(1e-5F), output_of(model)));
}

TEST(Groups, ARangeFittedToChannelsThatMaskingLeavesAliveKeepsThemWhole) {
  Model model = three_layers();
  const Quantizer dynamic{
      Tensor::scalar(1.0F), Tensor::scalar(0.0F), {0, 255}, 0, Ranging::kDynamic};
  quantize(model, "b", dynamic);
  quantize(model, "d", dynamic);
  const ChannelGroups found = find_groups(model);
  EXPECT_THAT(found.groups[0].whole_because, HasSubstr("fits its range"));
  EXPECT_TRUE(found.groups[1].is_prunable());
}

TEST(Groups, MasksSurviveACut) {
  Model model = three_layers();
  add_masks(model, {{"w_1", reshape(cast(iota(3), DType::kBool), {3, 1, 1})}});
  const ChannelGroups found = find_groups(model);
  EXPECT_THAT(find_masks(cut(model, found, some_units())).at("w_1").to_vector<int64_t>(),
              ElementsAre(0, 1, 1, 0, 1, 1, 0, 1, 1, 0, 1, 1));
}

}  // namespace
}  // namespace wring
