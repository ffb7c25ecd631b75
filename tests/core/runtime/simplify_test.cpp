#include "core/runtime/simplify.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/quantizer.h"
#include "core/runtime/executor.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

// Inputs whose names start with `w` become constants, between 0.5 and 1.5.
Model parse(const std::string& graph) {
  Model model = parse_onnx(R"(<ir_version: 8, opset_import: ["": 18]>)" + graph);
  uint64_t seed = 0;
  std::erase_if(model.graph.inputs, [&](const std::string& name) {
    if (!name.starts_with('w')) return false;
    const Tensor value = random_uniform(*known_shape(model, name), ++seed) + 0.5;
    (model.graph.constants[name] = cast(value, model.types.at(name).dtype)).freeze();
    return true;
  });
  return model;
}

Tensors run(const Model& model) {
  NamedTensors inputs;
  for (const std::string& name : model.graph.inputs) {
    Shape shape = *known_shape(model, name);
    std::ranges::replace(shape, -1, 3);
    inputs[name] =
        cast(random_uniform(shape, inputs.size() + 99) + -0.5, model.types.at(name).dtype);
  }
  return Executor(model, host()).run(inputs);
}

void expect_near(const Tensors& actual, const Tensors& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    ASSERT_EQ(actual[i].shape(), expected[i].shape());
    ASSERT_EQ(actual[i].dtype(), expected[i].dtype());
    const std::vector<double> values = expected[i].to_vector<double>();
    double largest = 1;
    for (const double value : values) largest = std::max(largest, std::abs(value));
    EXPECT_THAT(actual[i].to_vector<double>(),
                testing::Pointwise(testing::DoubleNear(tolerance * largest), values));
  }
}

// Also checks that the results stay, and that the original's constants are not written to.
Model simplified(const Model& original) {
  const Tensors expected = run(original);
  Model model = original;
  simplify(model);
  EXPECT_EQ(model.graph.inputs, original.graph.inputs);
  EXPECT_EQ(model.graph.outputs, original.graph.outputs);
  expect_near(run(model), expected, 1e-5);
  expect_near(run(original), expected, 0);
  return model;
}

std::vector<std::string> ops(const Model& model) {
  std::vector<std::string> list;
  for_each_node(model.graph, [&](const Node& node) { list.push_back(node.op); });
  return list;
}

std::vector<std::string> simplified_ops(const std::string& graph) {
  return ops(simplified(parse(graph)));
}

TEST(Simplify, FoldsPaddingBiasAndBatchNormIntoAConv) {
  const Model model = simplified(parse(R"(
    g (float[N, 2, 5, 5] x, float[4, 2, 3, 3] w, float[4] wb, float[4] w1, float[4] w2, float[4] w3,
       float[4] w4) => (float[N, 4, ?, ?] y)
      <int64[8] pads = {0, 0, 0, 2, 0, 0, 1, 0}, int64[4] shape = {1, 4, 1, 1}> {
      p = Pad(x, pads)
      [conv] a = Conv<pads = [1, 0, 0, 1]>(p, w)
      bias = Reshape(wb, shape)
      b = Add(a, bias)
      c = BatchNormalization<epsilon = 0.1>(b, w1, w2, w3, w4)
      d = Dropout(c)
      y = Identity(d)
    })"));
  ASSERT_THAT(ops(model), ElementsAre("Conv"));
  EXPECT_EQ(model.graph.nodes[0].name, "conv");
  EXPECT_THAT(model.graph.nodes[0].integers("pads"), ElementsAre(1, 2, 1, 1));
  EXPECT_EQ(model.graph.constants.size(), 2);
}

TEST(Simplify, FoldsIntoGroupedConvTransposeAndGemm) {
  EXPECT_THAT(simplified_ops(R"(g (float[N, 4, 3] x, float[4, 3, 2] w, float[6, 1] ws) => (y) {
                a = ConvTranspose<group = 2>(x, w)  b = Div(a, ws)  y = Sub(ws, b) })"),
              ElementsAre("ConvTranspose"));
  EXPECT_THAT(simplified_ops(R"(g (float[N, 4] x, float[4, 4] w, float[4] wb) => (y) {
                a = MatMul(x, w)
                b = Add(wb, a)
                c = Gemm<transB = 1, alpha = 2.0, beta = 3.0>(b, w, wb)
                y = Mul(c, wb) })"),
              ElementsAre("Gemm", "Gemm"));
  const Model model = simplified(parse(R"(g (float[2, 4] x, float[4, 3] w, float[2, 1] wc) => (y) {
    y = Gemm<alpha = 2.0, beta = 3.0>(x, w, wc) })"));
  EXPECT_TRUE(model.graph.nodes.at(0).attributes.empty());
}

TEST(Simplify, LeavesWhatIsNotPerChannelOrIsSeenElsewhere) {
  EXPECT_THAT(simplified_ops(R"(g (float[N, 3, 3] x, float[3, 3, 1] w, float[3] wv) => (y) {
                a = Conv(x, w)  y = Mul(a, wv) })"),
              ElementsAre("Conv", "Mul"));
  EXPECT_THAT(simplified_ops(R"(g (float[N, 3, 3] x, float[3, 3, 1] w, float wv) => (a, y) {
                a = Conv(x, w)  y = Mul(a, wv) })"),
              ElementsAre("Conv", "Mul"));
  EXPECT_THAT(simplified_ops(R"(g (float[N, 2, 3] x, float[3, 3] w, float[3] wb) => (y) {
                a = MatMul(x, w)  y = Add(a, wb) })"),
              ElementsAre("MatMul", "Add"));
  EXPECT_THAT(simplified_ops(R"(g (float[N, 3] x, float[3, 2] w) => (y)
                <float[2] mask = {0, -3.4e38}> { a = Gemm(x, w)  b = Add(a, mask)  y = Softmax(b) })"),
              ElementsAre("Gemm", "Add", "Softmax"));
  for (const char* pad : {"Pad(x, pads, wv)", "Pad<mode = \"edge\">(x, pads)", "Pad(x, crop)"}) {
    EXPECT_THAT(
        simplified_ops(fmt::format(R"(g (float[N, 3, 3] x, float[3, 3, 1] w, float wv) => (y)
                  <int64[6] pads = {{0, 0, 1, 0, 0, 1}}, int64[6] crop = {{0, 0, -1, 0, 0, 1}}>
                  {{ p = {}  y = Conv(p, w) }})",
                                   pad)),
        ElementsAre("Pad", "Conv"));
  }
}

TEST(Simplify, FoldsPaddingComputedFromFixedDimensions) {
  EXPECT_THAT(simplified_ops(R"(g (float[N, 2, 7] x, float[2, 2, 3] w) => (y)
                <int64[1] last = {-1}, int64[1] end = {9}, int64[1] four = {4},
                 int64[5] zeros = {0, 0, 0, 0, 0}> {
                s = Shape(x)  n = Gather(s, last)  m = Mod(n, four)
                pads = Concat<axis = 0>(zeros, m)  p = Pad(x, pads)  a = Conv(p, w)
                s2 = Shape(a)  n2 = Slice(s2, last, end)
                pads2 = Concat<axis = 0>(zeros, n2)  p2 = Pad(a, pads2)  y = Conv(p2, w) })"),
              ElementsAre("Conv", "Conv"));
  EXPECT_THAT(simplified_ops(R"(g (float[N, 2] x) => (y) <int64 first = {0}> {
                s = Shape(x)  y = Gather(s, first) })"),
              ElementsAre("Shape", "Gather"));
}

TEST(Simplify, CancelsTransposesAcrossResidualBlocks) {
  EXPECT_THAT(simplified_ops(R"(g (float[N, 4, 5, 2] x, float[2, 2, 1, 1] w, float[2] wb) => (y)
                <float low = {0}, float high = {6}> {
                a = Transpose<perm = [0, 3, 1, 2]>(x)  b = Conv(a, w)
                c = Transpose<perm = [0, 2, 3, 1]>(b)  d = Add(c, wb)  e = Clip(d, low, high)
                f = Transpose<perm = [0, 3, 1, 2]>(e)  g = Conv(f, w)
                h = Transpose<perm = [0, 2, 3, 1]>(g)  i = Add(h, e)
                j = Transpose<perm = [0, 3, 1, 2]>(i)  k = Conv(j, w)
                l = Transpose<perm = [0, 2, 3, 1]>(k)  y = Add(l, i) })"),
              ElementsAre("Transpose", "Conv", "Clip", "Conv", "Add", "Conv", "Add", "Transpose"));
}

TEST(Simplify, ReachesIntoBranchesWithoutChangingOuterWeights) {
  EXPECT_THAT(simplified_ops(R"(g (float[N, 3] x, bool c, float[3, 3] w, float[3] ws) => (y, z) {
                copy = Identity(x)
                y = If(c) <then_branch = t () => (p) { a = Gemm(copy, w)  p = Mul(a, ws) },
                           else_branch = e () => (q) { q = Identity(copy) }>
                z = MatMul(x, w) })"),
              ElementsAre("If", "Gemm", "Identity", "MatMul"));
}

TEST(Simplify, LeavesQuantizedWeightsAlone) {
  Model model = parse(R"(g (float[N, 3] x, float[3, 3] w, float[3] ws) => (y) {
    a = Gemm(x, w)  y = Mul(a, ws) })");
  NameMaker names(model.graph);
  redirect_inputs(model.graph, {{"w", "rounded"}});
  add_quantizer(model.graph, names, "w", "rounded",
                {Tensor::scalar(0.25F), Tensor::scalar(0.0F), {-8, 7}});
  sort_nodes(model.graph);
  EXPECT_THAT(ops(simplified(model)), ElementsAre("Quantizer", "Gemm", "Mul"));
}

// Every tensor is [3, 3, 3, 3], so that any node may read any of them and a wrong axis still fits.
std::string random_graph(unsigned seed) {
  const std::vector<std::string> choices{"Conv({0}, w)",
                                         "Conv({0}, w, wv)",
                                         "ConvTranspose({0}, w, wv)",
                                         "BatchNormalization({0}, wv, wu, wu, wv)",
                                         "Transpose<perm = [0, 2, 3, 1]>({0})",
                                         "Transpose<perm = [0, 2, 3, 1]>({0})",
                                         "Transpose<perm = [0, 3, 1, 2]>({0})",
                                         "Transpose<perm = [0, 3, 1, 2]>({0})",
                                         "Transpose({0})",
                                         "Add({0}, {1})",
                                         "Add({0}, wv)",
                                         "Mul(wc, {0})",
                                         "Sub(wc, {0})",
                                         "Div({0}, wc)",
                                         "Relu({0})",
                                         "Identity({0})",
                                         "Dropout({0})"};
  constexpr unsigned kNodes = 14;
  std::mt19937 random(seed);
  std::string nodes;
  for (unsigned i = 1; i <= kNodes; ++i) {
    const std::string recent = fmt::format("t{}", random() % 5 == 0 ? random() % i : i - 1);
    const std::string any = fmt::format("t{}", random() % i);
    nodes += fmt::format("t{} = ", i);
    nodes += fmt::format(fmt::runtime(choices[random() % choices.size()]), recent, any) + "\n";
  }
  return fmt::format(
      "g (float[N, 3, 3, 3] t0, float[3, 3, 1, 1] w, float[3] wv, float[3] wu, float[3, 1, 1] wc) "
      "=> (t{}, t{}) {{\n{}}}",
      kNodes, 1 + random() % (kNodes - 1), nodes);
}

TEST(Simplify, KeepsTheResultsOfRandomGraphsAndNeverGrowsThem) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    const std::string graph = random_graph(seed);
    SCOPED_TRACE(graph);
    const Model model = parse(graph);
    EXPECT_LE(simplified(model).graph.nodes.size(), model.graph.nodes.size());
  }
}

TEST(Widen, LeavesCastsOnlyAtTheBoundaryAndKeepsMasks) {
  // In float16, 64511 is the bits of -65504, and 64512 those of -infinity.
  const Model original = parse(R"(g (float16[N, 3] x, float16[3, 3] w) => (y, z, x)
    <float16[3] mask = {0, 64511, 64512}> {
    a = MatMul(x, w)
    b = Add(a, mask)
    c = Cast<to = 1>(b)
    d = Softmax(c)
    y = Cast<to = 10>(d)
    z = Add(y, a)
  })");
  Model model = original;
  widen_to_float32(model);
  EXPECT_THAT(ops(model),
              UnorderedElementsAre("Cast", "MatMul", "Add", "Softmax", "Add", "Cast", "Cast"));
  EXPECT_EQ(model.types.at("a").dtype, DType::kFloat32);
  EXPECT_THAT(model.graph.constants.at("mask").values<float>(), ElementsAre(0, -65504, -INFINITY));
  expect_near(run(model), run(original), 2e-3);
  widen_to_float32(model);
  EXPECT_EQ(ops(model).size(), 7);
}

}  // namespace
}  // namespace wring
