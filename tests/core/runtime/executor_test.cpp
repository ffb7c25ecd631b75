#include <gmock/gmock.h>

#include <thread>

#include "core/base/error.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/quantizer.h"
#include "core/runtime/cost.h"
#include "core/runtime/simplify.h"
#include "core/tensor/counters.h"
#include "core/tensor/layout.h"
#include "tests/core/runtime/models.h"

namespace wring::test_models {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

template <typename Matcher>
auto refuses(const Matcher& message) {
  return testing::ThrowsMessage<InputError>(message);
}

Tensor floats(const std::vector<float>& values) { return Tensor::of(values); }

// The first element of each observation, in order, for each observed tensor.
std::vector<std::vector<float>> observe(const Model& model, const std::vector<std::string>& names,
                                        const NamedTensors& inputs) {
  std::vector<std::vector<float>> seen(names.size());
  Executor(model, host(), names).run(inputs, [&](size_t position, const Tensor& value) {
    seen[position].push_back(value.to_vector<float>()[0]);
  });
  return seen;
}

std::vector<std::string> operators_of(const Model& model) {
  std::vector<std::string> ops;
  for_each_node(model.graph, [&](const Node& node) { ops.push_back(node.op); });
  return ops;
}

// Doubles x on each trip, and on those that `flags` marks also adds the input to it.
constexpr const char* kNested = R"(
    (float[1] x, int64 trips, bool[?] flags) => (float[1] y, float[?,1] history) {
      y, history = Loop(trips, , x) <body = body (int64 i, bool go, float[1] before) =>
                                               (bool again, float[1] after, float[1] doubled) {
        again = Identity(go)
        doubled = Add(before, before)
        unused = Neg(doubled)
        flag = Gather(flags, i)
        after = If(flag) <
            then_branch = yes () => (float[1] sum) { sum = Add(doubled, x) },
            else_branch = no () => (float[1] same) { same = Identity(doubled) }>
      }>
    })";

NamedTensors nested_inputs(int64_t trips) {
  return {{"x", floats({1})},
          {"trips", Tensor::scalar(trips)},
          {"flags", cast(floats({1, 0, 1}), DType::kBool)}};
}

// Its activations are large enough to come from the CPU's pool of blocks.
constexpr const char* kResidualBlocks = R"(
    (float[2,16,32,32] x, float[16,16,3,3] w_1, float[16,16,3,3] w_2, float[16] w_v,
     float[16] w_positive) => (float[2,16,32,32] y) <float scale = {0.1}, int8 zero = {0}> {
      codes = QuantizeLinear(w_2, scale, zero)
      rounded = DequantizeLinear(codes, scale, zero)
      a = Conv<pads = [1, 1, 1, 1]>(x, w_1)
      b = BatchNormalization(a, w_v, w_v, w_v, w_positive)
      c = Relu(b)
      q = QuantizeLinear(c, scale, zero)
      d = DequantizeLinear(q, scale, zero)
      e = Conv<pads = [1, 1, 1, 1]>(d, rounded)
      f = Add(e, x)
      h = Relu(f)
      i = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(h)
      j = Conv<pads = [1, 1, 1, 1]>(i, w_1)
      y = Add(h, j)
    })";

TEST(Executor, ObservesEachTimeThatATensorIsComputed) {
  EXPECT_THAT(
      observe(parse(kNested), {"x", "before", "sum", "same", "unused", "y", "x"}, nested_inputs(3)),
      ElementsAre(ElementsAre(1), ElementsAre(1, 3, 6), ElementsAre(3, 13), ElementsAre(6),
                  ElementsAre(-2, -6, -12), ElementsAre(13), ElementsAre(1)));
  EXPECT_THAT(observe(parse(kNested), {"same"}, nested_inputs(1)), ElementsAre(IsEmpty()));
}

TEST(Executor, ObservesConstantsAndWhatIsComputedFromThem) {
  const Model model = parse(R"((float[1] x) => (float[1] y) <float[1] c = {2}> {
      n = Neg(c)  m = Mul(n, c)  y = Add(x, m) })");
  EXPECT_THAT(observe(model, {"c", "n"}, {{"x", floats({1})}}),
              ElementsAre(ElementsAre(2), ElementsAre(-2)));
  EXPECT_THAT([&] { Executor(model, host(), {"z"}); }, refuses(HasSubstr("no tensor 'z'")));
}

TEST(Executor, LoopsStackTheirOutputsEvenWithNoTrips) {
  const Executor executor(parse(kNested), host());
  EXPECT_TRUE(agree(executor.run(nested_inputs(3)),
                    {floats({13}), Tensor::of<float>({3, 1}, {2, 6, 12})}, 0));
  const Tensors untouched = executor.run(nested_inputs(0));
  EXPECT_THAT(untouched[0].to_vector<float>(), ElementsAre(1));
  EXPECT_THAT(untouched[1].shape(), ElementsAre(0, testing::_));
}

TEST(Executor, ALoopStopsWhenItsConditionFails) {
  const Model model = parse(R"((float x) => (float y) <float limit = {20}> {
      start = Less(x, limit)
      y = Loop("", start, x) <body = body (int64 i, bool go, float a) => (bool again, float b) {
        b = Add(a, a)  again = Less(b, limit) }> })");
  const Executor executor(model, host());
  EXPECT_EQ(executor.run({{"x", Tensor::scalar(3.0F)}})[0].item<float>(), 24);
  EXPECT_EQ(executor.run({{"x", Tensor::scalar(30.0F)}})[0].item<float>(), 30);
}

TEST(Executor, ScansAlongAnyAxisInEitherDirection) {
  const Model model = parse(R"((float[2] start, float[2,3] x) => (float[2] total, float[2,3] y) {
      total, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_output_axes = [1],
          scan_input_directions = [1], scan_output_directions = [1],
          body = body (float[2] a, float[2] item) => (float[2] b, float[2] c) {
            b = Add(a, item)  c = Sub(b, start) }> })");
  const Tensors outputs =
      Executor(model, host())
          .run({{"start", floats({10, 20})}, {"x", Tensor::of<float>({2, 3}, {1, 2, 3, 4, 5, 6})}});
  EXPECT_TRUE(
      agree(outputs, {floats({16, 35}), Tensor::of<float>({2, 3}, {6, 5, 3, 15, 11, 6})}, 0));
}

TEST(Executor, CarriesASequenceThroughALoopWithoutChangingItsSource) {
  const Model model = parse(R"((float[3] x) => (float[?] y, int64 count) <int64 first = {0}> {
      items = SplitToSequence<keepdims = 0>(x)
      trips = SequenceLength(items)
      longer = Loop(trips, , items) <body = body (int64 i, bool go, seq(float) a) =>
                                                 (bool again, seq(float) b) {
        again = Identity(go)  item = SequenceAt(items, i)  negated = Neg(item)
        same = Identity(a)  b = SequenceInsert(same, negated) }>
      shorter = SequenceErase(longer, first)
      y = ConcatFromSequence<axis = 0, new_axis = 1>(shorter)
      count = SequenceLength(items) })");
  EXPECT_TRUE(agree(Executor(model, host()).run({{"x", floats({1, 2, 3})}}),
                    {floats({2, 3, -1, -2, -3}), Tensor::scalar<int64_t>(3)}, 0));
}

TEST(Executor, WorksInPlaceButNeverOnTheCallersInputs) {
  const Model model = parse(R"((float[2] x) => (float[2] y) <float scale = {1}, int8 zero = {0}> {
      a = Neg(x)  b = Identity(a)  c = Abs(b)  q = QuantizeLinear(c, scale, zero)
      d = DequantizeLinear(q, scale, zero)  y = Add(d, x) })");
  const NamedTensors inputs = {{"x", floats({1.25, -2})}};
  std::vector<void*> addresses;
  const Tensors outputs =
      Executor(model, host(), {"a", "c", "d"}).run(inputs, [&](size_t, const Tensor& value) {
        addresses.push_back(value.address());
      });
  EXPECT_THAT(addresses, AllOf(testing::SizeIs(3), testing::Each(outputs[0].address())));
  EXPECT_THAT(outputs[0].to_vector<float>(), ElementsAre(2.25, 0));
  EXPECT_THAT(inputs.at("x").to_vector<float>(), ElementsAre(1.25, -2));
}

TEST(Executor, FreesATensorAfterItsLastUse) {
  const Model model = parse(R"((float[2] x) => (float[4] y) {
      dead = Neg(x)  a = Abs(x)  b = Concat<axis = 0>(a, a)  y = Neg(b) })");
  std::vector<std::weak_ptr<Storage>> storages;
  Executor(model, host(), {"dead", "a", "y"})
      .run({{"x", floats({1, 2})}}, [&](size_t, const Tensor& value) {
        for (const auto& earlier : storages) EXPECT_TRUE(earlier.expired());
        storages.push_back(value.storage());
      });
  EXPECT_EQ(storages.size(), 3);
}

TEST(Executor, ASecondRunPreparesNothing) {
  const Model model = parse(kResidualBlocks);
  const Executor executor(model, host());
  const NamedTensors inputs = {{"x", channels_last(random_inputs(model).at("x"))}};
  const auto counts = [] {
    return std::vector<int64_t>{layer_counters.plans, layer_counters.packed_weights,
                                layer_counters.layout_copies, layer_counters.fresh_blocks};
  };
  const std::vector<int64_t> before = counts();
  executor.run(inputs);
  const std::vector<int64_t> after_one = counts();
  EXPECT_NE(after_one, before);
  executor.run(inputs);
  EXPECT_EQ(counts(), after_one);
}

TEST(Executor, ThreadsRunAtOnceAndGetTheSameBits) {
  constexpr int kThreads = 4;
  const Model model = parse(kResidualBlocks);
  const Executor shared(model, host());
  std::vector<Tensors> results(kThreads);
  {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int i = 0; i < kThreads; ++i) {
      threads.emplace_back([&, i] {
        for (int run = 0; run < 3; ++run) results[i] = shared.run(random_inputs(model, i));
      });
    }
  }
  const Executor alone(model, host());
  for (int i = 0; i < kThreads; ++i) {
    EXPECT_TRUE(agree(results[i], alone.run(random_inputs(model, i)), 0));
  }
}

TEST(Executor, RunsItsOwnQuantizer) {
  Model model = parse("(float[2,2] x) => (float[2,2] y) { y = Identity(x) }");
  NameMaker names(model.graph);
  add_quantizer(model.graph, names, "x", "rounded", {floats({0.5, 2}), floats({0, 1}), {-2, 3}, 0});
  model.graph.nodes[0].inputs = {"rounded"};
  sort_nodes(model.graph);
  const Tensors outputs =
      Executor(model, host()).run({{"x", Tensor::of<float>({2, 2}, {0.75, -9, 1, 9})}});
  EXPECT_THAT(outputs[0].to_vector<float>(), ElementsAre(1, -1, 0, 4));
}

TEST(Executor, RefusesInputsThatDoNotFit) {
  const Executor executor(parse("(float[n,2] image) => (float[n,2] y) { y = Neg(image) }"), host());
  const Tensor good = noise({3, 2}, 1);
  EXPECT_THAT([&] { executor.run({}); }, refuses(HasSubstr("input 'image' is missing")));
  EXPECT_THAT([&] { executor.run({{"images", good}}); },
              refuses(HasSubstr("did you mean 'image'")));
  EXPECT_THAT([&] { executor.run({{"image", cast(good, DType::kFloat64)}}); },
              refuses(HasSubstr("is float64, but the model takes float32")));
  EXPECT_THAT([&] { executor.run({{"image", noise({2, 3}, 1)}}); },
              refuses(HasSubstr("has shape [2, 3], but the model takes [?, 2]")));
}

TEST(Executor, ErrorsNameTheNodeAndItsInputShapes) {
  const Executor executor(
      parse("(float[?] a, float[?] b) => (float[?] y) { n = Neg(a)  [join] y = Add(n, b) }"),
      host());
  EXPECT_THAT([&] { executor.run({{"a", noise({2}, 1)}, {"b", noise({3}, 1)}}); },
              refuses(HasSubstr("node 'join' (Add) with inputs [2], [3]: ")));
}

TEST(Executor, ReportsEverythingUnsupportedAtOnce) {
  Model model = parse(R"((float[2] x, bool flag) => (float[2] y) {
      [first] a = custom.Warp(x)  [second] b = custom.Warp(a)  [odd] c = Neg(b)
      [never_needed] d = custom.Idle(x)
      y = If(flag) <then_branch = yes () => (float[2] e) { [inner] e = custom.Bend(c) },
                    else_branch = no () => (float[2] f) { f = Identity(c) }> })");
  model.graph.nodes[2].attributes["novelty"] = int64_t{1};
  EXPECT_THAT(unsupported_nodes(model),
              ElementsAre("Neg: attribute 'novelty' is not supported (node 'odd')",
                          "custom.Bend: the operator is not supported (node 'inner')",
                          "custom.Warp: the operator is not supported (nodes 'first', 'second')"));
  EXPECT_THAT([&] { Executor(model, host()); },
              refuses(AllOf(HasSubstr("novelty"), HasSubstr("Bend"), HasSubstr("Warp"))));
}

TEST(Executor, ExpandsFunctionsMoreThanOnceAndInsideBranches) {
  const Model model =
      parse(R"((float[5] x, bool flag) => (float[1] y) <int64[1] three = {3}, int64[1] one = {1}> {
      a = CenterCropPad(x, three)
      y = If(flag) <then_branch = yes () => (float[1] b) { b = CenterCropPad(a, one) },
                    else_branch = no () => (float[1] c) { c = CenterCropPad(x, one) }> })");
  EXPECT_THAT(
      observe(model, {"a", "y"}, {{"x", floats({1, 2, 3, 4, 5})}, {"flag", Tensor::scalar(true)}}),
      ElementsAre(ElementsAre(2), ElementsAre(3)));
}

TEST(Operators, PadRepeatsBeyondTheAxisAndCropsFirst) {
  const auto padded = [](const std::string& mode, int64_t before, int64_t after) {
    const Model model = parse("(float[3] x, int64[2] pads) => (float[?] y) { y = Pad<mode = \"" +
                              mode + "\">(x, pads) }");
    const NamedTensors inputs = {{"x", floats({1, 2, 3})},
                                 {"pads", Tensor::of(Shape{before, after})}};
    return Executor(model, host()).run(inputs)[0].to_vector<float>();
  };
  EXPECT_THAT(padded("reflect", 5, 0), ElementsAre(2, 1, 2, 3, 2, 1, 2, 3));
  EXPECT_THAT(padded("wrap", 0, 4), ElementsAre(1, 2, 3, 1, 2, 3, 1));
  EXPECT_THAT(padded("wrap", -1, 2), ElementsAre(2, 3, 2, 3));
  EXPECT_THAT(padded("edge", 2, -2), ElementsAre(1, 1, 1));
}

TEST(Operators, SliceTakesTheExtremeBoundsThatExportersWrite) {
  const Executor executor(
      parse(R"((float[4] x, int64[1] a, int64[1] b, int64[1] step) => (float[?] y) {
      y = Slice(x, a, b, , step) })"),
      host());
  const auto sliced = [&](int64_t start, int64_t end, int64_t step) {
    return executor
        .run({{"x", floats({1, 2, 3, 4})},
              {"a", Tensor::of(Shape{start})},
              {"b", Tensor::of(Shape{end})},
              {"step", Tensor::of(Shape{step})}})[0]
        .to_vector<float>();
  };
  EXPECT_THAT(sliced(-1, INT64_MIN, -1), ElementsAre(4, 3, 2, 1));
  EXPECT_THAT(sliced(INT64_MAX, 0, -2), ElementsAre(4, 2));
  EXPECT_THAT(sliced(1, INT64_MAX, INT64_MAX), ElementsAre(2));
  EXPECT_THAT(sliced(3, 1, 1), IsEmpty());
}

TEST(FoldConstants, MakesPlainWeightsButKeepsQuantizationAndLargeFills) {
  Model model = parse(R"((float[1,3] x, float[2,3] w_) => (float[?,?,?] y)
      <float scale = {0.1}, int8 zero = {0}, int64[3] large = {10000, 1, 1}> {
      turned = Transpose(w_)  weight = Identity(turned)
      q = QuantizeLinear(weight, scale, zero)  d = DequantizeLinear(q, scale, zero)
      p = MatMul(x, d)  fill = ConstantOfShape(large)  y = Add(p, fill) })");
  const NamedTensors inputs = random_inputs(model);
  const Tensors before = Executor(model, host()).run(inputs);
  fold_constants(model);
  EXPECT_THAT(operators_of(model), ElementsAre("QuantizeLinear", "DequantizeLinear", "MatMul",
                                               "ConstantOfShape", "Add"));
  EXPECT_TRUE(model.graph.constants.at("weight").is_row_major());
  EXPECT_FALSE(model.graph.constants.contains("w_") || model.graph.constants.contains("turned"));
  EXPECT_TRUE(agree(Executor(model, host()).run(inputs), before, 1e-6));
}

TEST(FoldConstants, AFailureInABranchWaitsUntilItIsTaken) {
  Model model =
      parse(R"((bool flag) => (float y) <float[1] table = {7}, int64 near = {0}, int64 one = {1}> {
      y = If(flag) <then_branch = yes () => (float a) { b = Gather(table, near)  a = Neg(b) },
                    else_branch = no () => (float c) { far = Add(one, one)  c = Gather(table, far) }> })");
  fold_constants(model);
  EXPECT_THAT(operators_of(model), testing::UnorderedElementsAre("If", "Neg", "Gather"));
  const Executor executor(model, host());
  EXPECT_EQ(executor.run({{"flag", Tensor::scalar(true)}})[0].item<float>(), -7);
  EXPECT_THAT([&] { executor.run({{"flag", Tensor::scalar(false)}}); },
              refuses(HasSubstr("(Gather)")));
}

TEST(Cost, CountsEachKindOfProduct) {
  const Model model = parse(R"((float[n,4,6,6] x, float[8,2,3,3] w_conv, float[8,3,2,2] w_up,
       float[8,5] w_matrix, float[7,120] w_gemm, float[1,12,7] w_in, float[1,12,3] w_hidden,
       float[3,2] w_last) => (float[?,?,?] y) <int64[1] one = {1}> {
      [conv] a = Conv<group = 2>(x, w_conv)
      [up] b = ConvTranspose<strides = [2, 2]>(a, w_up)
      [matmul] c = MatMul(b, w_matrix)
      d = Flatten(c)
      [gemm] e = Gemm<transB = 1>(d, w_gemm)
      f = Unsqueeze(e, one)
      [lstm] steps, h = LSTM<hidden_size = 3>(f, w_in, w_hidden)
      [einsum] y = Einsum<equation = "...j,jk->...k">(h, w_last) })");
  const auto counts_for = [](int64_t n) {
    return ElementsAre(Pair("conv", n * 8 * 16 * 18), Pair("einsum", 6), Pair("gemm", n * 840),
                       Pair("lstm", n * (84 + 36)), Pair("matmul", n * 120 * 8),
                       Pair("up", n * 8 * 16 * 12));
  };
  EXPECT_THAT(count_multiply_adds(model), counts_for(1));
  EXPECT_THAT(count_multiply_adds(model, {{"x", noise({3, 4, 6, 6}, 1)}}), counts_for(3));
}

TEST(Cost, CountsEveryTripOfALoop) {
  const Model model = parse(R"((float[1,3] x, int64 trips, float[3,3] w_) => (float[1,3] y) {
      y = Loop(trips, , x) <body = body (int64 i, bool go, float[1,3] a) => (bool again, float[1,3] b) {
        again = Identity(go)  [step] b = MatMul(a, w_) }> })");
  EXPECT_THAT(
      count_multiply_adds(model, {{"x", noise({1, 3}, 1)}, {"trips", Tensor::scalar<int64_t>(5)}}),
      ElementsAre(Pair("step", 45)));
}

}  // namespace
}  // namespace wring::test_models
