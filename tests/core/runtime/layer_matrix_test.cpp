#include "core/runtime/layer_matrix.h"

#include <gmock/gmock.h>

#include "core/runtime/executor.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

struct Case {
  std::string op;
  std::map<std::string, Attribute> attributes;
  Shape input;
  Shape weight;
};

TEST(LayerMatrix, RowsTimesTheMatrixAreTheLayersOutput) {
  const std::vector<Case> cases{
      {"Conv", {{"pads", Shape{1, 0, 2, 1}}, {"strides", Shape{2, 1}}}, {2, 3, 7, 6}, {4, 3, 3, 2}},
      {"Conv", {{"group", int64_t{2}}, {"dilations", Shape{2}}}, {2, 4, 9}, {6, 2, 3}},
      {"Conv", {{"group", int64_t{3}}, {"auto_pad", "SAME_UPPER"}}, {1, 3, 4, 4}, {3, 1, 2, 2}},
      {"Gemm", {{"transB", int64_t{1}}}, {5, 3}, {4, 3}},
      {"Gemm", {{"transA", int64_t{1}}}, {3, 5}, {3, 4}},
      {"MatMul", {}, {2, 5, 3}, {3, 4}}};
  for (const Case& layer : cases) {
    const Node node{"layer", layer.op, {"x", "w"}, {"y"}, layer.attributes};
    const Tensor x = random_uniform(layer.input, 1);
    const Tensor weight = random_uniform(layer.weight, 2);
    const Model model{
        .graph = {.inputs = {"x"}, .outputs = {"y"}, .constants = {{"w", weight}}, .nodes = {node}},
        .opset = 17,
        .types = {{"x", {}}, {"y", {}}}};
    const Tensor y = Executor(model, host()).run({{"x", x}}).front();

    const LayerMatrix view = LayerMatrix::of(node, layer.weight).value();
    const Tensor product = matmul(view.input_rows(x), swap_axes(view.matrix(weight), 1, 2));
    EXPECT_THAT(
        product.to_vector<float>(),
        testing::Pointwise(testing::FloatNear(1e-5F), view.output_rows(y).to_vector<float>()));
    EXPECT_EQ(view.output_shape(layer.input), y.shape());
    EXPECT_EQ(view.weight(view.matrix(weight)).to_vector<float>(), weight.to_vector<float>());
  }
}

}  // namespace
}  // namespace wring
