#include "core/graph/mask.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/quantizer.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using testing::ElementsAre;

Tensor flags(const Shape& shape, const std::vector<float>& values) {
  return cast(Tensor::of(shape, values), DType::kBool);
}

std::vector<float> values_of(const Model& model, const std::string& name) {
  return model.graph.constants.at(name).to_vector<float>();
}

std::vector<float> mask_of(const Model& model, const std::string& name) {
  return find_masks(model).at(name).to_vector<float>();
}

// Its weight is {1, 0, 3, 4}, where the zero is held.
Model masked_model() {
  Model model = parse_onnx(R"(<ir_version: 8, opset_import: ["": 17]>
    g (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {0, 6}> {
      t = Transpose(w)
      y = Gemm(x, t, b)
    })");
  add_masks(model, {{"w", flags({2, 2}, {1, 0, 1, 1})}});
  return model;
}

TEST(Mask, MasksAddUpAndRestoreOnlyWhatTheyHeld) {
  Model model = masked_model();
  model.graph.constants["w"] = model.graph.constants["w"] * 10.0;
  add_masks(model, {{"w", flags({2, 1}, {1, 0})}, {"b", flags({2}, {1, 0})}});
  EXPECT_THAT(values_of(model, "w"), ElementsAre(10, 0, 0, 0));
  EXPECT_THAT(mask_of(model, "b"), ElementsAre(1, 0)) << "a bias that is zero by itself is free";
  restore_masked(model);
  EXPECT_THAT(values_of(model, "w"), ElementsAre(10, 2, 3, 4));
  EXPECT_THAT(values_of(model, "b"), ElementsAre(0, 6));
  EXPECT_TRUE(find_masks(model).empty());
}

TEST(Mask, FollowsAWeightThatIsRenamedAndTransposed) {
  Model model = masked_model();
  model.graph.constants["folded"] = swap_axes(model.graph.constants["w"], 0, 1);
  redirect_inputs(model.graph, {{"t", "folded"}});
  remove_unused(model);
  EXPECT_THAT(mask_of(model, "folded"), ElementsAre(1, 1, 0, 1));
  EXPECT_THROW(restore_masked(model), InputError);
}

TEST(Mask, IsFoundBehindAQuantizer) {
  Model model = masked_model();
  NameMaker names(model.graph);
  redirect_inputs(model.graph, {{"t", "q"}});
  add_quantizer(model.graph, names, "t", "q", {Tensor::scalar(1.0F), Tensor::scalar(0.0F)});
  sort_nodes(model.graph);
  EXPECT_THAT(mask_of(model, "w"), ElementsAre(1, 0, 1, 1));
  EXPECT_THROW(restore_masked(model), InputError);
}

TEST(Mask, AnEditsDamageCanBeUndone) {
  Model model = masked_model();
  const NamedTensors masks = find_masks(model);
  model.graph.constants["w"] = model.graph.constants["w"] + 1.0;
  add_masks(model, masks);
  EXPECT_THAT(values_of(model, "w"), ElementsAre(2, 0, 4, 5));
  restore_masked(model);
  EXPECT_THAT(values_of(model, "w"), ElementsAre(2, 2, 4, 5));
}

}  // namespace
}  // namespace wring
