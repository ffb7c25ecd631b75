#include <fmt/format.h>

#include <random>

#include "core/runtime/plan.h"
#include "tests/core/runtime/models.h"

namespace wring::test_models {
namespace {

constexpr const char* kScalars = R"(<
    float zero = {0}, float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float six = {6}, float root_two = {1.4142135}, float cubic = {0.044715},
    float root_two_by_pi = {0.7978846}, float quick = {1.702}, float epsilon = {0.00001},
    int64[1] last = {-1}, float scale = {0.02}, float other_scale = {0.03}, int8 middle = {3},
    int8 low = {-8}, int8 high = {7}, int8[4] middles = {0, 1, -2, 3},
    float[4] scales = {0.01, 0.02, 0.03, 0.04}>)";

// Each computes `y` from `t`.
const std::vector<std::string> kActivations = {
    "y = Relu(t)",
    "y = Clip(t, zero, six)",
    "y = Clip(t, , half)",
    "y = Sigmoid(t)",
    "y = Tanh(t)",
    "y = HardSwish(t)",
    "y = HardSigmoid<alpha = 0.3>(t)",
    "y = LeakyRelu<alpha = 0.1>(t)",
    "y = Elu<alpha = 0.7>(t)",
    "y = Gelu(t)",
    "y = Gelu<approximate = \"tanh\">(t)",
    "a = Sigmoid(t)  y = Mul(a, t)",
    "a = Mul(t, quick)  b = Sigmoid(a)  y = Mul(t, b)",
    "a = HardSigmoid<alpha = 0.16666667>(t)  y = Mul(t, a)",
    "a = Add(t, three)  b = Clip(a, zero, six)  c = Mul(t, b)  y = Div(c, six)",
    "a = Div(t, root_two)  b = Erf(a)  c = Add(b, one)  d = Mul(t, c)  y = Mul(d, half)",
    "a = Div(t, root_two)  b = Erf(a)  c = Add(one, b)  d = Mul(half, c)  y = Mul(t, d)",
    R"(a = Mul(t, half)  b = Pow(t, three)  c = Mul(b, cubic)  d = Add(t, c)
       e = Mul(d, root_two_by_pi)  f = Tanh(e)  h = Add(f, one)  y = Mul(a, h))",
    R"(a = Mul(t, t)  b = Mul(t, a)  c = Mul(cubic, b)  d = Add(t, c)  e = Mul(root_two_by_pi, d)
       f = Tanh(e)  h = Add(one, f)  i = Mul(t, h)  y = Mul(half, i))",
};

constexpr const char* kNormalize = R"(
    m = ReduceMean(x, last)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean(p, last)
    e = Add(v, epsilon)  s = Sqrt(e)  n = Div(d, s))";

Model make(const std::string& inputs, const std::string& nodes,
           const std::string& outputs = "float[?,?,?,?] y") {
  return parse(fmt::format("({}) => ({}) {} {{ {} }}", inputs, outputs, kScalars, nodes));
}

// Checks that fusion keeps the result, and returns the number of steps that it leaves.
size_t checked_steps(const Model& model, const std::vector<std::string>& observed = {},
                     double tolerance = 1e-4) {
  const NamedTensors inputs = random_inputs(model);
  EXPECT_TRUE(agree(Executor(model, host(), observed).run(inputs),
                    Executor(model, host(), computed_tensors(model)).run(inputs), tolerance));
  return make_plan(model, host(), observed, {}, std::nullopt).steps.size();
}

TEST(Fusion, EveryActivationIsOneStepAloneOrAfterAProduct) {
  for (const std::string& activation : kActivations) {
    SCOPED_TRACE(activation);
    EXPECT_EQ(checked_steps(make("float[2,4,5,5] t", activation)), 1);
    EXPECT_EQ(checked_steps(
                  make("float[2,4,5,5] x, float[3,4,3,3] w_", "t = Conv(x, w_)\n" + activation)),
              1);
    EXPECT_EQ(
        checked_steps(make("float[1,2,5,4] x, float[4,3] w_", "t = MatMul(x, w_)\n" + activation)),
        1);
  }
}

TEST(Fusion, LeavesFormulasThatOnlyResembleAnActivation) {
  const auto steps = [](const char* nodes) {
    return checked_steps(make("float[2,4,5,5] t, float[2,4,5,5] u", nodes));
  };
  EXPECT_EQ(steps("a = Sigmoid(u)  y = Mul(a, t)"), 2);
  EXPECT_EQ(steps("a = HardSigmoid(t)  y = Mul(t, a)"), 2);
  EXPECT_EQ(steps("a = Div(t, two)  b = Erf(a)  c = Add(b, one)  d = Mul(t, c)  y = Mul(d, half)"),
            5);
  EXPECT_EQ(steps("a = Add(t, two)  b = Clip(a, zero, six)  c = Mul(t, b)  y = Div(c, six)"), 4);
}

TEST(Fusion, StopsAtAnObservedTensorButMayEndInOne) {
  const Model model = make(
      "float[2,4,5,5] x, float[4,4,3,3] w_, float[4,1,1] w_bias, float[4] w_a, float[4] w_positive",
      R"(c = Conv<pads = [1, 1, 1, 1]>(x, w_)  b = Add(c, w_bias)
         n = BatchNormalization(b, w_a, w_a, w_a, w_positive)  s = Add(x, n)  y = Relu(s))");
  EXPECT_EQ(checked_steps(model), 1);
  EXPECT_EQ(checked_steps(model, {"y"}), 1);
  EXPECT_EQ(checked_steps(model, {"s"}), 2);
  EXPECT_EQ(checked_steps(model, {"n"}), 3);
  EXPECT_EQ(checked_steps(model, {"c"}), 5);
}

TEST(Fusion, KeepsATensorThatSomethingElseReads) {
  const char* inputs = "float[2,4,5,5] x, float[4,4,1,1] w_";
  EXPECT_EQ(checked_steps(make(inputs, "c = Conv(x, w_)  r = Relu(c)  y = Sub(c, r)")), 3);
  EXPECT_EQ(checked_steps(
                make(inputs, "c = Conv(x, w_)  y = Relu(c)", "float[?,?,?,?] y, float[?,?,?,?] c")),
            2);
}

TEST(Fusion, AnAddendMayEnlargeTheResult) {
  const char* nodes = "c = Conv(x, w_)  s = Add(c, r)  y = Relu(s)";
  EXPECT_EQ(checked_steps(make("float[2,4,3,3] x, float[4,4,3,3] w_, float[2,4,5,5] r", nodes)), 1);
  EXPECT_EQ(checked_steps(make("float[1,4,5,5] x, float[1,4,1,1] w_, float[2,3,5,5] r", nodes)), 1);
  EXPECT_EQ(checked_steps(make("float[3,4] x, float[4,1] w_, float[5] w_bias, float[2,2,3,5] r",
                               "p = MatMul(x, w_)  b = Add(p, w_bias)  y = Add(r, b)")),
            1);
}

TEST(Fusion, SpelledOutLayerNormIsOneStep) {
  const std::string affine = std::string(kNormalize) + " k = Mul(n, w_a)  y = Add(k, w_b)";
  EXPECT_EQ(checked_steps(make("float[1,2,3,8] x, float[8] w_a, float[8] w_b", affine)), 1);
  EXPECT_EQ(checked_steps(make("float[1,2,3,8] x, float[1] w_a, float[8] w_b", affine)), 1);
  EXPECT_EQ(checked_steps(make("float[1,2,3,8] x", kNormalize, "float[?,?,?,?] n")), 1);
  EXPECT_EQ(checked_steps(make("float[1,2,3,8] x", kNormalize, "float[?,?,?,?] n"), {"v"}), 7);
}

TEST(Fusion, QuantizeThenDequantizeIsOneExactStep) {
  const auto steps = [](const std::string& nodes, const std::vector<std::string>& observed = {}) {
    return checked_steps(make("float[2,4,5,5] x", nodes), observed, 0);
  };
  const std::string quantize = "q = QuantizeLinear(x, scale, middle)\n";
  EXPECT_EQ(steps(quantize + "y = DequantizeLinear(q, scale, middle)"), 1);
  EXPECT_EQ(steps(quantize + "c = Clip(q, low, high)  y = DequantizeLinear(c, scale, middle)"), 1);
  EXPECT_EQ(
      steps("q = QuantizeLinear(x, scales, middles)  y = DequantizeLinear(q, scales, middles)"), 1);
  EXPECT_EQ(steps(quantize + "y = DequantizeLinear(q, scale, middle)", {"q"}), 2);
  EXPECT_EQ(steps(quantize + "y = DequantizeLinear(q, other_scale, middle)"), 2);
  // The second reader only passes on the first one's result.
  EXPECT_EQ(steps(quantize + R"(a = DequantizeLinear(q, scale, middle)  r = Neg(a)
                                b = DequantizeLinear(q, scale, middle)  y = Mul(r, b))"),
            4);
}

// Every tensor broadcasts to [2, 4, 4, 4] and has 4 channels and columns, so any node may read any.
Model random_model(std::mt19937& random) {
  const std::vector<std::string> forms = {
      "{0} = Conv<pads = [1, 1, 1, 1]>({1}, w_wide)",
      "{0} = Conv({1}, w_point, w_vector)",
      "{0} = MatMul({1}, w_matrix)",
      "{0} = Add({1}, {2})",
      "{0} = Add({2}, {1})",
      "{0} = Add({1}, w_vector)",
      "{0} = Add(w_channels, {1})",
      "{0} = BatchNormalization({1}, w_vector, w_vector, w_vector, w_positive)",
      "{0} = Relu({1})",
      "{0} = Clip({1}, zero, one)",
      "{0}_gate = Sigmoid({1})  {0} = Mul({0}_gate, {1})",
      "{0} = Mul({1}, half)",
      "{0} = Transpose<perm = [0, 3, 2, 1]>({1})",
      "{0} = Identity({1})",
  };
  std::vector<std::string> names = {"row", "x"};
  const auto any = [&] { return names[random() % names.size()]; };
  std::string nodes;
  for (int i = 0; i < 10; ++i) {
    const std::string first = random() % 4 == 0 ? any() : names.back();
    const std::string second = any();
    const std::string& form = forms[random() % forms.size()];
    names.push_back(fmt::format("t{}", i));
    nodes += fmt::format(fmt::runtime(form), names.back(), first, second) + "\n";
  }
  return make(
      R"(float[2,4,4,4] x, float[1,4,1,4] row, float[4,4,3,3] w_wide, float[4,4,1,1] w_point,
                 float[4,4] w_matrix, float[4] w_vector, float[1,4,1,1] w_channels, float[4] w_positive)",
      nodes, fmt::format("float[?,?,?,?] t9, float[?,?,?,?] t{}", random() % 9));
}

TEST(Fusion, KeepsTheResultsAndObservationsOfRandomGraphs) {
  for (uint32_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Model model = random_model(random);
    const std::vector<std::string> all = computed_tensors(model);
    const size_t chosen = random() % all.size();
    const NamedTensors inputs = random_inputs(model, seed);
    const auto run = [&](const std::vector<std::string>& observed, size_t position) {
      Tensors seen;
      Tensors outputs =
          Executor(model, host(), observed).run(inputs, [&](size_t i, const Tensor& value) {
            if (i == position) seen.push_back(value * 1.0);
          });
      outputs.insert(outputs.end(), seen.begin(), seen.end());
      return outputs;
    };
    const Tensors fused = run({all[chosen]}, 0);
    ASSERT_EQ(fused.size(), 3);
    ASSERT_TRUE(agree(fused, run(all, chosen), 1e-3));
  }
}

}  // namespace
}  // namespace wring::test_models
