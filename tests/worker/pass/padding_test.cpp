#include "worker/pass/padding.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "core/base/random.h"
#include "core/data/input_binding.h"
#include "core/runtime/executor.h"
#include "core/tensor/layout.h"
#include "tests/core/runtime/models.h"
#include "worker/worker.h"

namespace wring {
namespace {

// Int64 [rows, length]: 1 at the first `lengths` positions of each row, or the last.
Tensor mask_of_lengths(const std::vector<int64_t>& lengths, int64_t length, bool at_end = false) {
  std::vector<int64_t> flags;
  for (const int64_t own : lengths) {
    for (int64_t at = 0; at < length; ++at) flags.push_back((at_end ? length - 1 - at : at) < own);
  }
  return Tensor::of({std::ssize(lengths), length}, flags);
}

Batch completed_batch(const Model& model, NamedTensors inputs, int64_t repeats = 0,
                      const DatasetOptions& options = {}) {
  const int64_t rows = inputs.begin()->second.dim(0);
  Batch batch{.samples = rows - repeats, .rows = rows, .inputs = std::move(inputs)};
  InputBinding(options, input_specs(model)).complete(batch);
  return batch;
}

MarkedTensor marked_output(const Model& model, const Batch& batch) {
  PaddingTrace trace = PaddingFinder(model).trace(batch);
  return Executor(model, host()).run(batch.inputs, trace).front();
}

// "SHAPE FLAGS", or "all".
std::string show_valid(const Tensor& valid) {
  if (!valid.defined()) return "all";
  std::string text = to_string(valid.shape()) + " ";
  for (const uint8_t flag : valid.to_vector<uint8_t>()) text += flag != 0 ? '1' : '0';
  return text;
}

std::string show_output(const Model& model, const Batch& batch) {
  return show_valid(without_repeats(marked_output(model, batch), batch).valid);
}

std::vector<double> counted_values(const CountedTensor& x) {
  std::vector<double> values = x.value.to_vector<double>();
  if (!x.valid.defined()) return values;
  const auto flags = broadcast_to(x.valid, x.value.shape()).to_vector<uint8_t>();
  std::erase_if(values, [&](const double& value) { return flags[&value - values.data()] == 0; });
  return values;
}

// Each makes y from x [B, T, 4], and would do so alike from a sample alone and padded with zeros.
// `c` is x as [B, 4, T].
const std::vector<std::string> kPaddedGraphs = {
    "y = MatMul(x, w_square)",
    "a = MatMul(x, w_square) b = Add(a, x) y = Relu(b)",
    "y = Transpose<perm = [1, 0, 2]>(x)",
    "a = Flatten<axis = 2>(x) y = Gemm<transB = 1>(a, w_square)",
    "a = Transpose<perm = [1, 0, 2]>(x) b = Flatten<axis = 2>(a) y = Gemm<transB = 1>(w_square, b)",
    "s = Shape(x) a = Flatten<axis = 2>(x) b = Neg(a) y = Reshape(b, s)",
    "y = Flatten(c)",
    "y = MatMul(x, c)",
    "s = MatMul(x, c) y = MatMul(s, x)",
    "y = MatMul(c, x)",
    "y = MatMul(x, w_vector)",
    "y = MatMul(w_vector, c)",
    R"(h = Reshape(x, heads) q = Transpose<perm = [0, 2, 1, 3]>(h)
       k = Transpose<perm = [0, 2, 3, 1]>(h) s = MatMul(q, k) y = Flatten<axis = 2>(s))",
    R"(h = Reshape(x, heads) y = Einsum<equation = "bqhd,bkhd->hbqk">(h, h))",
    R"(y = Einsum<equation = "...d,de->e...">(x, w_square))",
    "y = Conv<pads = [1, 1]>(c, w_conv)",
    "y = Conv<strides = [2]>(c, w_conv)",
    "a = Conv<pads = [1, 1]>(c, w_conv) b = Add(a, c) y = Relu(b)",
    "y = Conv<pads = [4, 0], dilations = [2]>(c, w_conv)",
    "a = Pad(c, causal) y = Conv(a, w_conv)",
    "a = Conv<pads = [2, 2]>(c, w_conv) y = Slice(a, zero, minus_two, two)",
    "y = Conv<pads = [1, 1], strides = [2]>(c, w_conv)",
    "y = AveragePool<kernel_shape = [3], strides = [3]>(c)",
    "y = ConvTranspose<strides = [3]>(c, w_conv)",
    R"(y = Resize<mode = "nearest">(c, "", doubling))",
    "y = Slice(x, one, far, one)",
    "y = Slice(x, zero, minus_two, one)",
    "a, y = Split<axis = 2, num_outputs = 2>(x)",
    "y = Tile(x, twice)",
    "y = Concat<axis = 1>(x, x)",
    "p = ReduceSum(x, one) y = Concat<axis = 1>(p, x)",
    "p = ReduceSum(x, one) s = Shape(x) e = Expand(p, s) y = Concat<axis = 2>(x, e)",
    "y = ReduceSum<keepdims = 0>(x, one)",
    "y = ReduceMax<keepdims = 0>(c, one)",
    "i = ArgMax<axis = 2, keepdims = 0>(x) y = Gather(w_square, i)",
    "i = ArgMax<axis = 2>(x) y = GatherElements<axis = 2>(x, i)",
    "y, i = TopK(x, two)",
    "y = LayerNormalization(x, w_vector)",
    "a = Transpose<perm = [1, 0, 2]>(x) y = RNN<hidden_size = 4>(a, w_cell, w_cell)",
    "s = SplitToSequence<axis = 2, keepdims = 0>(x) y = SequenceAt(s, first)",
    R"(s = SplitToSequence<axis = 1, keepdims = 0>(x)
       y = ConcatFromSequence<axis = 0, new_axis = 1>(s))",
    R"(y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
           body = b (float[B, 4] step) => (float[B, 4] out) { out = Neg(step) }>(x))",
    R"(t = Equal(one, one) y = If<then_branch = t () => (float[B, 4, T] u) { u = Neg(c) },
                                  else_branch = e () => (float[B, 4, T] v) { v = Abs(c) }>(t))",
};

Model padded_graph(const std::string& nodes) {
  return test_models::parse(R"((float[B, T, 4] x, int64[B, T] attention_mask, float[4, 4] w_square,
        float[4] w_vector, float[4, 4, 3] w_conv, float[1, 4, 4] w_cell) => (float[] y)
      <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] minus_two = {-2},
       int64[1] far = {99}, int64 first = {0}, int64[4] heads = {0, 0, 2, 2},
       int64[3] twice = {1, 2, 1}, int64[6] causal = {0, 0, 2, 0, 0, 0},
       float[3] doubling = {1, 1, 2}> { c = Transpose<perm = [0, 2, 1]>(x) )" +
                            nodes + "}");
}

// The sizes often coincide: 4 is also the number of channels, and of rows.
TEST(Padding, WhatCountsIsWhatEachSampleGivesAlone) {
  for (const std::string& nodes : kPaddedGraphs) {
    const Model model = padded_graph(nodes);
    const Executor executor(model, host());
    for (uint64_t seed = 0; seed < 12; ++seed) {
      const int64_t length = seed % 3 == 0 ? 7 : 4;
      const int64_t repeats = seed / 2 % 2;
      // These would meet other positions of a sample that starts later.
      const bool counts_from_start =
          nodes.find("strides") != std::string::npos || nodes.find("far") != std::string::npos;
      const bool at_end = seed % 2 == 1 && !counts_from_start;
      std::vector<int64_t> lengths(4);
      for (size_t row = 0; row < 4; ++row) lengths[row] = 3 + random_bits(seed, row) % (length - 2);
      const Tensor mask = mask_of_lengths(lengths, length, at_end);
      const Tensor x =
          test_models::noise({4, length, 4}, seed) * unsqueeze(cast(mask, DType::kFloat32), 2);

      std::vector<double> expected;
      for (int64_t row = 0; row < 4 - repeats; ++row) {
        const auto alone = [&](const Tensor& all) {
          return slice(slice(all, 0, row, 1), 1, at_end ? length - lengths[row] : 0, lengths[row]);
        };
        const Tensor y = executor.run({{"x", alone(x)}, {"attention_mask", alone(mask)}}).front();
        std::ranges::copy(y.to_vector<double>(), std::back_inserter(expected));
      }
      const Batch batch = completed_batch(model, {{"x", x}, {"attention_mask", mask}}, repeats);
      std::vector<double> counted =
          counted_values(without_repeats(marked_output(model, batch), batch));
      std::ranges::sort(expected);
      std::ranges::sort(counted);
      EXPECT_TRUE(test_models::agree({Tensor::of(counted)}, {Tensor::of(expected)}, 1e-5))
          << nodes << ", seed " << seed << ": " << counted.size() << " for " << expected.size();
    }
  }
}

TEST(Padding, TheLayersTellWhichAxisOfAFixedInputIsPadded) {
  const auto valid = [](const std::string& nodes) {
    const Model model = test_models::parse(
        R"((float[1, 3, 3] x, int64[1, 3] attention_mask, float[3, 3] w_square, float[3] w_vector,
            float[3, 3, 1] w_conv) => (float[] y, float[] z) <int64[1] one = {1}> {
          y = Identity(x) )" +
        nodes + "}");
    return show_output(model,
                       completed_batch(model, {{"x", test_models::noise({1, 3, 3}, 1)},
                                               {"attention_mask", mask_of_lengths({2}, 3)}}));
  };
  EXPECT_EQ(valid("z = MatMul(x, w_square)"), "[1, 3, 1] 110");
  EXPECT_EQ(valid("z = MatMul(w_square, x)"), "[1, 1, 3] 110");
  EXPECT_EQ(valid("z = Conv(x, w_conv)"), "[1, 1, 3] 110");
  EXPECT_EQ(valid("t = Transpose<perm = [0, 2, 1]>(x) z = Conv(t, w_conv)"), "[1, 3, 1] 110");
  EXPECT_EQ(valid("t = Transpose<perm = [0, 2, 1]>(x) z = Add(t, w_vector)"), "[1, 1, 3] 110");
  EXPECT_EQ(valid("m = Cast<to = 1>(attention_mask) u = Unsqueeze(m, one) z = Mul(x, u)"),
            "[1, 1, 3] 110");
}

TEST(Padding, NoSampleDropsOutBecauseItsResultWasReadAtPadding) {
  for (const char* nodes :
       {"y = Gather<axis = 1>(x, first)", "y = Slice(x, zero, one, one)",
        "y = MaxPool<kernel_shape = [4]>(c)", "a = Conv(c, w_conv) y = GlobalMaxPool(a)",
        R"(a = Flatten<axis = 2>(x) i = Constant<value_ints = [0, 4]>() y = Gather(a, i))"}) {
    const Model model = padded_graph(nodes);
    const NamedTensors inputs = {{"x", test_models::noise({2, 4, 4}, 1)},
                                 {"attention_mask", mask_of_lengths({1, 4}, 4, true)}};
    EXPECT_EQ(show_output(model, completed_batch(model, inputs)), "all") << nodes;
  }
}

// What counts in `shown`, among inputs of ones that all have one row.
std::string valid_input(const std::map<std::string, Shape>& others, const NamedTensors& masks,
                        const std::string& shown, const DatasetOptions& options = {}) {
  NamedTensors inputs = masks;
  for (const auto& [name, shape] : others) {
    inputs[name] = full(shape, 1, name.ends_with("ids") ? DType::kInt64 : DType::kFloat32);
  }
  Model model{.graph = {.outputs = {shown}}, .opset = 20};
  for (const auto& [name, value] : inputs) {
    model.graph.inputs.push_back(name);
    TensorType& type = model.types[name] = {value.dtype(), std::vector<Dimension>()};
    for (const int64_t size : value.shape()) type.shape->push_back({size});
  }
  return show_output(model, completed_batch(model, inputs, 0, options));
}

TEST(Padding, MasksAreKnownByTheirUsualNamesAndForms) {
  const auto valid = [](const std::string& name, const Tensor& mask,
                        const DatasetOptions& options = {}) {
    return valid_input({{"input_ids", {1, 3}}}, {{name, mask}}, "input_ids", options);
  };
  const Tensor plain = mask_of_lengths({2}, 3);
  for (const char* name : {"attention_mask", "input_mask:0", "Attention_Masks", "attn_mask",
                           "serving_default_attention_mask:0"}) {
    EXPECT_EQ(valid(name, plain), "[1, 3] 110") << name;
  }
  for (const char* name : {"mask", "global_attention_mask", "special_tokens_mask"}) {
    EXPECT_EQ(valid(name, plain), "all") << name;
  }
  EXPECT_EQ(valid("mask", plain, {.mask = "mask"}), "[1, 3] 110");
  EXPECT_EQ(valid("attention_mask", plain, {.finds_masks = false}), "all");
  EXPECT_EQ(valid("src_key_padding_mask", map(MapOp::kNot, cast(plain, DType::kBool))),
            "[1, 3] 110");
  EXPECT_THROW(valid("padding_mask", plain), InputError);

  const auto added = [&](const Shape& shape, const std::vector<float>& hides) {
    return valid("attention_mask", Tensor::of(shape, hides) * -1e9);
  };
  EXPECT_EQ(added({1, 1, 1, 3}, {0, 0, 1}), "[1, 3] 110");
  EXPECT_EQ(added({1, 1, 1, 3}, {0, 0, 0}), "all");
  EXPECT_EQ(added({1, 1, 3, 3}, {0, 1, 1, 0, 0, 1, 0, 0, 0}), "all");  // causal
  EXPECT_EQ(added({1, 1, 3, 3}, {0, 1, 1, 0, 0, 1, 0, 0, 1}), "[1, 3] 110");
  const Tensor true_where_hidden = Tensor::of<int64_t>({1, 1, 3, 3}, {0, 1, 1, 0, 0, 1, 0, 0, 0});
  EXPECT_EQ(valid("attention_mask", true_where_hidden), "all");
}

TEST(Padding, EachMaskGoesWithItsOwnInputs) {
  const std::map<std::string, Shape> both = {{"input_ids", {1, 3}}, {"decoder_input_ids", {1, 3}}};
  NamedTensors masks = {{"attention_mask", mask_of_lengths({2}, 3)}};
  EXPECT_EQ(valid_input(both, masks, "decoder_input_ids"), "all");
  masks["decoder_attention_mask"] = mask_of_lengths({1}, 3);
  EXPECT_EQ(valid_input(both, masks, "input_ids"), "[1, 3] 110");
  EXPECT_EQ(valid_input(both, masks, "decoder_input_ids"), "[1, 3] 100");

  const std::map<std::string, Shape> decoder = {{"input_ids", {1, 3}},
                                                {"encoder_hidden_states", {1, 3, 8}}};
  masks = {{"encoder_attention_mask", mask_of_lengths({2}, 3)}};
  EXPECT_EQ(valid_input(decoder, masks, "input_ids"), "all");
  EXPECT_EQ(valid_input(decoder, masks, "encoder_hidden_states"), "[1, 3, 1] 110");

  const std::map<std::string, Shape> clip = {{"input_ids", {1, 3}}, {"pixel_values", {1, 3, 2, 4}}};
  masks = {{"attention_mask", mask_of_lengths({2}, 3)}};
  EXPECT_EQ(valid_input(clip, masks, "pixel_values"), "all");
  masks["pixel_mask"] = reshape(mask_of_lengths({3, 3}, 4), {1, 2, 4});
  EXPECT_EQ(valid_input(clip, masks, "pixel_values"), "[1, 1, 2, 4] 11101110");
}

TEST(Padding, ALongerMaskBeginsWithTheCache) {
  const NamedTensors mask = {{"attention_mask", Tensor::of<int64_t>({1, 5}, {0, 1, 1, 1, 0})}};
  const std::map<std::string, Shape> growing = {{"input_ids", {1, 2}},
                                                {"past_key_values.0.key", {1, 2, 3, 8}}};
  EXPECT_EQ(valid_input(growing, mask, "input_ids"), "[1, 2] 10");
  EXPECT_EQ(valid_input(growing, mask, "past_key_values.0.key"), "[1, 1, 3, 1] 011");
  const std::map<std::string, Shape> fixed = {{"input_ids", {1, 2}}, {"cache_k", {1, 2, 5, 8}}};
  EXPECT_EQ(valid_input(fixed, mask, "input_ids"), "all");
  EXPECT_EQ(valid_input(fixed, mask, "cache_k"), "[1, 1, 5, 1] 01110");
}

TEST(Padding, AMaskOfWholeSamplesOrOfTheOutputsPositions) {
  const Model model = test_models::parse(R"((float[B, 2, 6] x) => (float[] y) {
      y = MaxPool<kernel_shape = [2], strides = [2]>(x) })");
  Batch batch{.samples = 2, .rows = 2, .inputs = {{"x", test_models::noise({2, 2, 6}, 1)}}};
  batch.mask = cast(Tensor::of<int64_t>({1, 0}), DType::kBool);
  EXPECT_EQ(show_output(model, batch), "[2, 1, 1] 10");
  batch.mask = cast(mask_of_lengths({2, 1}, 3), DType::kBool);
  EXPECT_EQ(show_output(model, batch), "[2, 1, 3] 110100");
}

TEST(Padding, LabelsHaveThePaddingOfTheirScores) {
  const Tensor mask = cast(mask_of_lengths({2, 1}, 2), DType::kBool);
  const Tensor scores = test_models::noise({2, 2, 2}, 1);
  EXPECT_EQ(show_valid(valid_positions({scores, unsqueeze(mask, 1)}, {}, {2, 2})), "[2, 2] 1110");
  EXPECT_EQ(show_valid(valid_positions({scores, unsqueeze(mask, 2)}, {}, {2, 2})), "[2, 2] 1110");
  EXPECT_EQ(show_valid(valid_positions({scores}, mask, {2, 2})), "all");
  EXPECT_EQ(show_valid(valid_positions({}, mask, {2, 2})), "[2, 2] 1110");
  // The classes are the positions.
  EXPECT_EQ(show_valid(valid_positions({test_models::noise({2, 2}, 1), mask}, mask, {2})), "all");
}

}  // namespace
}  // namespace wring
