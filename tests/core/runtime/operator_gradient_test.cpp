// Gradients through the executor, against finite differences.
#include <gmock/gmock.h>

#include <set>

#include "core/base/error.h"
#include "core/graph/packed/activation_rounding.h"
#include "core/graph/quantizer.h"
#include "core/graph/row_rounding.h"
#include "core/runtime/registry.h"
#include "core/runtime/value.h"
#include "tests/core/runtime/models.h"
#include "tests/support/devices.h"
#include "tests/support/finite_differences.h"

namespace wring::test {
namespace {

// A graph that computes `y`. Every input is tracked; those named "positive..." are in [1.2, 2.4].
struct Case {
  std::string inputs;
  std::string nodes;
  std::string constants;
  int opset = 24;

  Model model() const {
    const std::string initializers = constants.empty() ? "" : "<" + constants + ">";
    return test_models::parse(
        "(" + inputs + ") => (float[] y) " + initializers + " {" + nodes + "}", opset);
  }
};
using Cases = std::vector<Case>;

Cases elementwise_cases() {
  Cases cases;
  for (const std::string op : {"Abs",
                               "Acos",
                               "Asin",
                               "Asinh",
                               "Atan",
                               "Atanh",
                               "Cos",
                               "Cosh",
                               "Elu",
                               "Erf",
                               "Exp",
                               "Gelu",
                               "Identity",
                               "HardSigmoid",
                               "HardSwish",
                               "LeakyRelu",
                               "Neg",
                               "Relu",
                               "Selu",
                               "Shrink",
                               "Sigmoid",
                               "Sin",
                               "Sinh",
                               "Softplus",
                               "Softsign",
                               "Swish",
                               "Tan",
                               "Tanh",
                               "Dropout",
                               "Cast<to=1>",
                               "ThresholdedRelu<alpha=0.0>"}) {
    cases.push_back({"float[2,4] a", "y = " + op + "(a)"});
  }
  for (const std::string op : {"Acosh", "Log", "Reciprocal", "Sqrt"}) {
    cases.push_back({"float[2,3] positive", "y = " + op + "(positive)"});
  }
  for (const std::string op : {"Add", "Max", "Mean", "Min", "Mul", "PRelu", "Sub", "Sum"}) {
    cases.push_back({"float[2,3] a, float[3] b", "y = " + op + "(a, b)"});
  }
  for (const std::string op : {"Div", "Mod<fmod=1>", "Pow"}) {
    cases.push_back(
        {"float[2,3] positive, float[1] positive2", "y = " + op + "(positive, positive2)"});
  }
  return cases;
}

Cases reduction_cases() {
  Cases cases;
  for (const std::string op :
       {"L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"}) {
    cases.push_back({"float[2,3] positive", "y = Reduce" + op + "<keepdims=0>(positive, axes)",
                     "int64[1] axes={-1}"});
  }
  for (const std::string op :
       {"Softmax<axis=1>", "LogSoftmax", "LpNormalization", "LpNormalization<p=1>",
        "LRN<size=3, alpha=1.0>", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool",
        "AveragePool<kernel_shape=[2,2], pads=[1,0,1,0]>", "LpPool<kernel_shape=[2,2]>",
        "MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>"}) {
    cases.push_back({"float[1,4,3,2] a", "y = " + op + "(a)"});
  }
  return cases;
}

// clang-format off
Cases array_cases() {
  const std::string matrix = "float[3,4] a";
  return {
      {matrix, "y = Clip(a, low, high)", "float low={-0.5}, float high={0.5}"},
      {"float[6] a, float b", "high = Add(b, width) y = Clip(a, b, high)", "float width={0.9}"},
      {matrix, "y = Pow(a, power)", "float power={3}"},
      {matrix, "y = CastLike(a, like)", "float like={0}"},
      {matrix, "y = Dropout<seed=1>(a, ratio, on)", "float ratio={0.5}, bool on={1}"},
      {matrix + ", float[4] b", "less = Less(a, b) y = Where(less, a, b)"},
      {"float[3] a", "y = DequantizeLinear<axis=1>(codes, a)", "int8[2,3] codes={1,-2,3,0,2,1}"},
      {matrix, "y = CumSum<exclusive=1, reverse=1>(a, axis)", "int64 axis={1}"},
      {matrix, "y = CumSum(a, axis)", "int64 axis={0}"},
      {"float[3,1] a", "y = Expand(a, shape)", "int64[3] shape={2,1,2}"},
      {"float[2,3,2] a", "t = Transpose<perm=[2,0,1]>(a) y = Flatten(t)"},
      {matrix, "r = Reshape(a, shape) s = Squeeze(r) y = Unsqueeze(s, axes)", "int64[3] shape={2,1,-1}, int64[1] axes={0}"},
      {matrix, "y = Slice(a, from, to, axes, step)", "int64[1] from={3}, int64[1] to={0}, int64[1] axes={1}, int64[1] step={-2}"},
      {matrix, "l, r = Split<axis=1, num_outputs=2>(a) y = Concat<axis=0>(r, l, r)"},
      {"float[2,2] a", "y = Tile(a, repeats)", "int64[2] repeats={2,3}"},
      {"float[1,4,2,2] a", "y = DepthToSpace<blocksize=2>(a)"},
      {"float[1,1,4,2] a", "y = SpaceToDepth<blocksize=2>(a)"},
      {matrix + ", float b", "y = Pad(a, pads, b)", "int64[4] pads={1,-1,0,2}"},
      {matrix, R"(y = Pad<mode="edge">(a, pads))", "int64[4] pads={1,-1,0,2}"},
      {matrix, R"(y = Pad<mode="reflect">(a, pads))", "int64[4] pads={1,2,0,2}"},
      {matrix, "y = Trilu(a)"},
      {matrix, "y = Gather<axis=1>(a, i)", "int64[2,2] i={0,3,-1,1}"},
      {matrix, "y = GatherElements<axis=1>(a, i)", "int64[2,2] i={0,3,1,1}"},
      {matrix, "y = GatherND(a, i)", "int64[2,2] i={0,3,1,1}"},
      {matrix + ", float[2,2] b", "y = ScatterElements<axis=1>(a, i, b)", "int64[2,2] i={0,3,1,2}"},
      {matrix + ", float[2,4] b", R"(y = ScatterND<reduction="add">(a, i, b))", "int64[2,1] i={2,2}"},
      {"float[2,3,2] a, float[2,1,2] b", "y = TensorScatter(a, b, i)", "int64[2] i={2,0}"},
      {matrix, "y = ReverseSequence(a, lengths)", "int64[4] lengths={1,2,3,2}"},
      {"float[2] a", "y = OneHot(i, depth, a)", "int64[2] i={2,0}, int64 depth={3}"},
      {matrix, "y = Compress<axis=0>(a, kept)", "bool[3] kept={1,0,1}"},
      {matrix, "y, i = TopK(a, k)", "int64[1] k={2}"},
  };
}

Cases layer_cases() {
  const std::string image = "float[2,2,3,3] a";
  const std::string scaled = image + ", float[2] s, float[2] b";
  const std::string sequence = "float[3,2,2] a, float[1,2,2] h";
  return {
      {image + ", float[3,2,2,2] w, float[3] b", "y = Conv<pads=[1,0,0,1], strides=[2,1]>(a, w, b)"},
      {image + ", float[2,1,2,2] w, float[2] b", "y = ConvTranspose<strides=[2,2], output_padding=[1,0], group=2>(a, w, b)"},
      {"float[3,2] a, float[4,3] w, float[4] b", "y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(a, w, b)"},
      {"float[2,3] a, float[3,4] w, float[2,4] b", "y = Gemm(a, w, b)"},
      {"float[2,2,3] a, float[2,3,2] b", R"(y = Einsum<equation="bij,bjk->ki">(a, b))"},
      {"float[2,3,3] a", R"(y = Einsum<equation="bii->i">(a))"},
      {scaled + ", float[2] m, float[2] positive", "y = BatchNormalization(a, s, b, m, positive)"},
      {scaled, "y, mean, variance = BatchNormalization<training_mode=1>(a, s, b, m, m)", "float[2] m={1,1}"},
      {scaled, "y = InstanceNormalization(a, s, b)"},
      {scaled, "y = GroupNormalization<num_groups=1>(a, s, b)"},
      {"float[2,2,3] a, float[2,3] s, float[2,3] b", "y = LayerNormalization<axis=1>(a, s, b)"},
      {"float[2,4] a, float[4] s", "y = RMSNormalization(a, s)"},
      {"float[1,2,4] a", "p, i = MaxPool<kernel_shape=[2], strides=[2]>(a) y = MaxUnpool<kernel_shape=[2], strides=[2]>(p, i)"},
      {"float[1,4,4] a", "y = Col2Im(a, image, block)", "int64[2] image={3,3}, int64[2] block={2,2}"},
      {image, "y = Resize(a, , scales)", "float[4] scales={1,1,2,1.5}"},
      {image, R"(y = Resize<mode="linear">(a, , , sizes))", "int64[4] sizes={2,2,5,2}"},
      {image, R"(y = Resize<mode="cubic">(a, , scales))", "float[4] scales={1,1,2,1}"},
      {image + ", float[2,2,1,2] g", "y = GridSample(a, g)"},
      {image, "y = RoiAlign<output_height=2>(a, boxes, i)", "float[1,4] boxes={0.2,0.4,2.1,2.5}, int64[1] i={1}"},
      {"float[1,1,3,3] a, float[2,1,2,2] w, float[1,8,2,2] o", "y = DeformConv(a, w, o)"},
      {sequence + ", float[1,2,2] w, float[1,2,2] r, float[1,4] b", "y = RNN<hidden_size=2>(a, w, r, b, , h)"},
      {sequence + ", float[1,6,2] w, float[1,6,2] r, float[1,12] b", "y = GRU<hidden_size=2, linear_before_reset=1>(a, w, r, b, , h)"},
      {sequence + ", float[1,6,2] w, float[1,6,2] r", "all, y = GRU<hidden_size=2>(a, w, r, , lengths, h)", "int32[2] lengths={3,1}"},
      {sequence + ", float[1,8,2] w, float[1,8,2] r, float[1,16] b, float[1,6] p", "y = LSTM<hidden_size=2>(a, w, r, b, , h, h, p)"},
      {"float[3,1,2] a, float[2,8,2] w, float[2,8,2] r", R"(y = LSTM<hidden_size=2, direction="bidirectional">(a, w, r))"},
  };
}

// Patterns that the executor fuses, here with weights that are not constants.
Cases fused_cases() {
  const std::string conv = "float[2,2,2,2] a, float[2,2,1,1] w, float[2] b";
  return {
      {conv, "c = Conv(a, w, b) s = Add(c, a) y = Relu(s)"},
      {conv, "c = Conv(a, w, b) g = Sigmoid(c) y = Mul(c, g)"},
      {conv + ", float[2] s", "c = Conv(a, w) n = BatchNormalization(c, s, b, m, m) y = Relu(n)", "float[2] m={0.5,1}"},
      {"float[2,2,2,2] a", "c = Conv(a, w) n = BatchNormalization(c, m, m, m, m) y = Relu(n)", "float[2,2,1,1] w={1,-2,0.5,1}, float[2] m={0.5,1}"},
      {"float[2,2,3] a, float[3,3] w, float[3] b", "p = MatMul(a, w) q = Add(p, b) r = Add(q, a) y = Gelu(r)"},
      {"float[2,4] a, float[4] s", "m = ReduceMean(a, last) d = Sub(a, m) q = Mul(d, d) v = ReduceMean(q, last) "
       "e = Add(v, epsilon) r = Sqrt(e) n = Div(d, r) y = Mul(n, s)", "int64[1] last={-1}, float epsilon={0.01}"},
  };
}

Cases control_cases() {
  return {
      {"float[3] a, float[3] b", "top = ReduceMax<keepdims=0>(a) c = Greater(top, zero) y = If(c) <"
       "then_branch = t () => (float[3] p) {p = Mul(a, b)}, else_branch = e () => (float[3] q) {q = Neg(a)}>", "float zero={0}"},
      {"float[3] a, float[3] w", "last, y = Loop(trips, , a) <body = b (int64 i, bool go, float[3] h) => "
       "(bool on, float[3] next, float[3] each) {on = Identity(go) m = Mul(h, w) next = Tanh(m) each = Add(next, h)}>", "int64 trips={3}"},
      {"float[2] a, float[3,2] b", "last, y = Scan<num_scan_inputs=1, body = s (float[2] h, float[2] x) => "
       "(float[2] next, float[2] each) {next = Mul(h, x) each = Sin(next)}>(a, b)"},
      {"float[3,2] a, float[1,2] b", "parts = SplitToSequence(a) more = SequenceInsert(parts, b) "
       "fewer = SequenceErase(more, one) y = ConcatFromSequence<axis=0>(fewer)", "int64 one={1}"},
      {"float[2] a", "list = SequenceConstruct(a, a) item = SequenceAt(list, one) "
       "maybe = Optional(item) y = OptionalGetElement(maybe)", "int64 one={1}"},
      // Side branches with no gradient.
      {"float[4] a", "i = ArgMax(a) best = Gather(a, i) s = Shape(a) n = Cast<to=1>(s) r = Round(a) "
       "c = Less(r, n) m = Cast<to=1>(c) p = Mul(a, m) q = Mul(p, n) y = Add(q, best)"},
  };
}

Cases runtime_cases() {
  return {
      {"float[2,3,4] q, float[2,3,4] k, float[2,3,4] v, float[12] b, float[1,2,3,4] s, float[2,2,1,2] p",
       "y, keys, values = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, b, lengths, s, p, p)",
       "int32[2] lengths={2, 4}"},
      {"float[1,2,4] q, float[1,2,2] k, float[1,2,2] v, float[1,1,1,2] p, float[3,1] c",
       "y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(q, k, v, p, p, last, total, c, c)",
       "int32[1] last={2}, int32 total={3}"},
      {"float[1,2,4] x, float[3,1] c, float[3,1] s",
       "y = com.microsoft.RotaryEmbedding(x, places, c, s)", "int64[1,2] places={2, 0}"},
      {"float[1,3,2] x, float[2,12] w, float[12] b", "y = com.microsoft.Attention<num_heads=2>(x, w, b)"},
      {"float[1,2,4] x, float[4] b, float[4] g",
       "a = com.microsoft.BiasGelu(x, b) y = com.microsoft.SkipLayerNormalization<epsilon=0.1>(a, x, g, b, b)"},
      {"float[3,4] words, float[2,4] places, float[4] g",
       R"(y = com.microsoft.EmbedLayerNormalization<epsilon=0.1>(ids, "", words, places, "", g, g))",
       "int32[1,2] ids={2, 0}"},
  };
}
// clang-format on

const std::map<std::string, Cases>& all_cases() {
  static const std::map<std::string, Cases> kCases = {{"elementwise", elementwise_cases()},
                                                      {"reductions", reduction_cases()},
                                                      {"arrays", array_cases()},
                                                      {"layers", layer_cases()},
                                                      {"fused", fused_cases()},
                                                      {"runtime", runtime_cases()},
                                                      {"control", control_cases()}};
  return kCases;
}

Tensors sample_inputs(const Model& model) {
  Tensors inputs;
  for (const std::string& name : model.graph.inputs) {
    const bool is_positive = name.starts_with("positive");
    inputs.push_back(spaced(*known_shape(model, name), inputs.size() + 1, is_positive ? 1.2 : -0.9,
                            is_positive ? 2.4 : 0.9));
  }
  return inputs;
}

Differentiable function_of(const Model& model, Device& device = host()) {
  return [names = model.graph.inputs,
          executor = std::make_shared<Executor>(model, device)](Tensors& inputs) {
    NamedTensors named;
    for (size_t i = 0; i < names.size(); ++i) named[names[i]] = inputs[i];
    return executor->run(named);
  };
}

Tensor gradient_at(const Case& test, const std::vector<float>& values) {
  Tensors leaves = {track(Tensor::of(values))};
  return gradients_of(total(function_of(test.model())(leaves)[0]), leaves)[0];
}

TEST(OperatorGradient, MatchesFiniteDifferences) {
  for (const auto& [kind, cases] : all_cases()) {
    for (const Case& test : cases) {
      SCOPED_TRACE(test.nodes);
      EXPECT_NO_THROW({
        const Model model = test.model();
        expect_finite_differences(function_of(model), sample_inputs(model));
      });
    }
  }
}

class GradientOnDevice : public DeviceTest {
 protected:
  static Tensors gradients_on(Device& where, const Model& model) {
    Tensors leaves;
    for (const Tensor& input : sample_inputs(model))
      leaves.push_back(track(to_device(input, where)));
    return gradients_of(weighted_loss(function_of(model, where), leaves), leaves);
  }
};
INSTANTIATE_TEST_SUITE_P(Devices, GradientOnDevice, testing::Values("emulated", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(GradientOnDevice, MatchesTheCpus) {
  for (const auto& [kind, cases] : all_cases()) {
    for (const Case& test : cases) {
      SCOPED_TRACE(test.nodes);
      const Model model = test.model();
      const Tensors expected = gradients_on(host(), model);
      const Tensors actual = gradients_on(device(), model);
      for (size_t i = 0; i < expected.size(); ++i) {
        expect_slopes(actual[i], to_device(expected[i], device()), expected[i].to_vector<double>());
      }
    }
  }
}

TEST(OperatorGradient, EveryDifferentiableOperatorHasACase) {
  // The roundings' estimates are stated below, and the others take no floats or give none.
  std::set<std::string> covered = {kQuantizerOp,         kRowRoundingOp,  kRoundActivationsOp,
                                   "OptionalHasElement", "SequenceEmpty", "SequenceLength"};
  for (const auto& [kind, cases] : all_cases()) {
    for (const Case& test : cases) {
      const Model model = test.model();
      for_each_node(model.graph, [&](const Node& node) { covered.insert(node.op); });
    }
  }
  std::vector<std::string> names = operator_names();
  for (const auto& table : {control_flow_operators(), sequence_operators()}) {
    for (const ValueOperator& entry : table) names.push_back(entry.op);
  }
  for (const std::string& op : names) {
    const Node node{.op = op, .attributes = {{"to", int64_t{1}}}};
    EXPECT_TRUE(covered.contains(op) || !has_gradient(node)) << op;
  }
}

TEST(OperatorGradient, ATrackedExponentIsNotTakenForAConstant) {
  const Case test = {"float[1] a", "y = Pow(base, a)", "float[1] base={3}"};
  EXPECT_NEAR(gradient_at(test, {2}).item<double>(), 9 * std::log(3), 1e-5);
}

constexpr const char* kGrid = "float scale={0.5}, uint8 zero={0}";

TEST(OperatorGradient, PassesStraightThroughAQuantizer) {
  const Case test = {"float[3] a",
                     "q = QuantizeLinear(a, scale, zero) y = DequantizeLinear(q, scale, zero)",
                     kGrid};
  EXPECT_THAT(gradient_at(test, {-1, 1.2F, 200}).to_vector<float>(), testing::ElementsAre(0, 1, 0));
}

TEST(OperatorGradient, PassesStraightThroughATablesRounding) {
  Model model = Case{"float[3] a", "y = Identity(a)"}.model();
  model.graph.nodes = {row_rounding_node("rounding", "a", "y", {table_format(4)})};
  Tensors leaves = {track(Tensor::of(std::vector<float>{-1, 0.01F, 2}))};
  const Tensor rounded = function_of(model)(leaves)[0];
  EXPECT_EQ(rounded.to_vector<float>()[1], 0);
  EXPECT_THAT(gradients_of(total(rounded), leaves)[0].to_vector<float>(), testing::Each(1));
}

TEST(OperatorGradient, PassesStraightThroughAServersRounding) {
  Model model = Case{"float[3] a", "y = Identity(a)"}.model();
  model.graph.nodes = {activation_rounding_node("a", "y", {})};
  Tensors leaves = {track(Tensor::of(std::vector<float>{-1, 0.001F, 2}))};
  const Tensor rounded = function_of(model)(leaves)[0];
  EXPECT_EQ(rounded.to_vector<float>()[1], 0);
  EXPECT_THAT(gradients_of(total(rounded), leaves)[0].to_vector<float>(), testing::Each(1));
}

TEST(OperatorGradient, APathWithoutOneIsAnErrorThatNamesTheNode) {
  const std::vector<std::pair<std::string, std::string>> paths = {
      {"Round", "[culprit] b = Round(a)"},
      {"Cast", "[culprit] i = Cast<to=7>(a) n = Neg(i) b = Cast<to=1>(n)"},
      {"ArgMax", "[culprit] i = ArgMax(a) b = CastLike(i, a)"},
      {"QuantizeLinear",
       "[culprit] q = QuantizeLinear(a, scale, zero) t = Transpose(q) b = DequantizeLinear(t, "
       "scale, zero)"},
  };
  for (const auto& [op, nodes] : paths) {
    const Case test = {"float[2] a", nodes + " y = Add(a, b)", kGrid};
    const auto go_back = [&] { gradient_at(test, {1, 2}); };
    EXPECT_THAT(go_back, testing::ThrowsMessage<InputError>(
                             testing::HasSubstr("node 'culprit' (" + op + ") has no gradient")));
  }
}

}  // namespace
}  // namespace wring::test
