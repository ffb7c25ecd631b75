// What ONNX's own cases leave out of the arithmetic, reducing, indexing and random operators.
#include <gtest/gtest.h>

#include <cmath>

#include "core/base/error.h"
#include "core/runtime/registry.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using Attributes = std::map<std::string, Attribute>;
using Floats = std::vector<float>;
using Integers = std::vector<int64_t>;

Tensors run(const std::string& op, Tensors inputs, const Attributes& attributes = {},
            const std::string& name = "node") {
  const Node node = {.name = name, .op = op, .attributes = attributes};
  NodeReader reader(node, 24);
  return find_operator(node)->build(reader)(inputs);
}

Floats floats(const Tensors& outputs) { return outputs[0].to_vector<float>(); }
Integers integers(const Tensors& outputs) { return outputs[0].to_vector<int64_t>(); }
Tensor list(const Integers& values) { return Tensor::of(values); }
float average(const Tensor& x) { return mean(cast(x, DType::kFloat32), all_axes(x)).item<float>(); }

TEST(ArrayOperators, WideIntegersStayExact) {
  constexpr int64_t kBig = (int64_t{1} << 60) + 1;
  EXPECT_EQ(integers(run("Clip", {list({0}), Tensor::scalar(kBig)})), Integers{kBig});
  EXPECT_EQ(integers(run("CumSum", {list({kBig, -3}), list({0})})), (Integers{kBig, kBig - 3}));
  EXPECT_EQ(integers(run("TopK", {list({kBig - 1, kBig}), list({1})})), Integers{kBig});
  EXPECT_EQ(integers(run("Unique", {list({kBig, kBig - 1})})), (Integers{kBig - 1, kBig}));
}

TEST(ArrayOperators, ReductionsDoNotOverflowOnTheWay) {
  const Tensor halves = cast(list({300, 400}), DType::kFloat16);
  EXPECT_EQ(floats(run("ReduceL2", {halves})), Floats{500});
  EXPECT_EQ(
      floats(run("ReduceLogSumExp",
                 {Tensor::of<float>({2, 2}, {1000, -INFINITY, -INFINITY, -INFINITY}), list({1})})),
      (Floats{1000, -INFINITY}));
}

TEST(ArrayOperators, ElementIndicesMayCoverOnlyACorner) {
  const Tensor x = Tensor::of<int64_t>({2, 2}, {1, 2, 3, 4});
  const Tensor indices = Tensor::of<int64_t>({1, 1}, {1});
  EXPECT_EQ(integers(run("GatherElements", {x, indices})), Integers{3});
  EXPECT_EQ(integers(run("ScatterElements", {x, indices, indices * 9.0})), (Integers{1, 2, 9, 4}));
  EXPECT_EQ(x.to_vector<int64_t>(), (Integers{1, 2, 3, 4}));
}

TEST(ArrayOperators, EmptyTensorsPassThrough) {
  const Tensor none = Tensor::empty({0, 2}, DType::kInt64);
  const Tensor x = Tensor::of<int64_t>({2, 2}, {1, 2, 3, 4});
  EXPECT_EQ(run("GatherND", {x, none})[0].shape(), Shape{0});
  EXPECT_EQ(integers(run("ScatterND", {x, none, list({})})), (Integers{1, 2, 3, 4}));
  EXPECT_EQ(run("TopK", {none, list({1})})[1].shape(), (Shape{0, 1}));
  EXPECT_EQ(run("NonZero", {none})[0].shape(), (Shape{2, 0}));
  EXPECT_EQ(run("Unique", {none})[0].shape(), Shape{0});
  EXPECT_EQ(run("CumSum", {none, list({0})}, {{"reverse", int64_t{1}}})[0].shape(), none.shape());
}

TEST(ArrayOperators, PositionsOutOfRangeAreRefused) {
  const Tensor x = full({2, 2, 2}, 0, DType::kFloat32);
  EXPECT_THROW(run("GatherND", {x, list({0, 2})}), InputError);
  EXPECT_THROW(run("GatherND", {x, list({0, 0, 0, 0})}), InputError);
  EXPECT_THROW(run("ScatterND", {x, list({0}), x}), InputError);
  EXPECT_THROW(run("TopK", {x, list({3})}), InputError);
  EXPECT_THROW(run("ReverseSequence", {x, list({1, 3})}), InputError);
  EXPECT_THROW(run("TensorScatter", {x, x, list({0, -1})}), InputError);
  EXPECT_THROW(run("ReduceSum", {x, list({0, -3})}), InputError);
}

TEST(ArrayOperators, TopKTakesNanAsGreatest) {
  const Tensor x = Tensor::of<float>({1, NAN, -INFINITY, INFINITY, 1});
  EXPECT_EQ(run("TopK", {x, list({5})})[1].to_vector<int64_t>(), (Integers{1, 3, 0, 4, 2}));
}

TEST(RandomOperators, AreKeyedBySeedOrElseByName) {
  const Attributes unseeded = {{"shape", Integers{8}}};
  const Attributes seeded = {{"shape", Integers{8}}, {"seed", 1.0F}};
  const auto draw = [](const Attributes& attributes, const char* name) {
    return floats(run("RandomUniform", {}, attributes, name));
  };
  EXPECT_EQ(draw(unseeded, "a"), draw(unseeded, "a"));
  EXPECT_NE(draw(unseeded, "a"), draw(unseeded, "b"));
  EXPECT_EQ(draw(seeded, "a"), draw(seeded, "b"));
}

// The bounds are about four standard errors.
TEST(RandomOperators, FollowTheirDistributions) {
  const Tensor x = full({40000}, 0.3, DType::kFloat32);
  const Tensor normal = run("RandomNormalLike", {x}, {{"mean", 5.0F}, {"scale", 2.0F}})[0];
  EXPECT_NEAR(average(normal), 5, 0.04);
  EXPECT_NEAR(average(map(MapOp::kSquare, normal + -5.0)), 4, 0.12);
  EXPECT_NEAR(average(run("RandomUniformLike", {x}, {{"low", 2.0F}, {"high", 4.0F}})[0]), 3, 0.012);
  EXPECT_NEAR(average(run("Bernoulli", {x})[0]), 0.3, 0.01);

  const Tensors dropped = run("Dropout", {x, Tensor::scalar(0.25F), Tensor::scalar(true)});
  EXPECT_NEAR(average(dropped[0]), 0.3, 0.004);
  EXPECT_NEAR(average(dropped[1]), 0.75, 0.01);

  const Tensor logits = Tensor::of<float>({1, 3}, {0, -INFINITY, std::log(3.0F)});
  EXPECT_NEAR(average(run("Multinomial", {logits}, {{"sample_size", int64_t{40000}}})[0]), 1.5,
              0.02);
}

}  // namespace
}  // namespace wring
