// What the layer operators refuse. Their results are checked by ONNX's own cases, and against ONNX
// Runtime in tests/e2e/test_layer_operators.py.
#include <gmock/gmock.h>

#include <cmath>

#include "core/base/error.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

struct Call {
  std::string op;
  Tensors inputs;
  std::map<std::string, Attribute> attributes;
  int64_t opset = 23;

  Tensors operator()() const {
    Node node{.op = op, .outputs = {"y"}, .attributes = attributes};
    for (const Tensor& input : inputs) node.inputs.emplace_back(input.defined() ? "x" : "");
    NodeReader reader(node, opset);
    Tensors arguments = inputs;
    return find_operator(node)->build(reader)(arguments);
  }
};

Tensor ones(const Shape& shape, DType dtype = DType::kFloat32) { return full(shape, 1, dtype); }
Tensor bytes(const Shape& shape) { return ones(shape, DType::kUInt8); }
Tensor number(int64_t value) { return Tensor::scalar(value); }
Tensor numbers(const Shape& values) { return Tensor::of(values); }
Tensor floats(const std::vector<float>& values) { return Tensor::of(values); }

std::vector<Call> valid_calls() {
  const Tensor x = ones({2, 2, 3, 3});
  const Tensor weight = ones({2, 2, 2, 2});
  const Tensor pair = ones({2});
  const Tensor one = ones({});
  const std::map<std::string, Attribute> window = {{"kernel_shape", Shape{2, 2}}};
  return {
      {"Conv", {x, weight, pair}, {{"auto_pad", "SAME_LOWER"}}},
      {"ConvTranspose", {x, weight, pair}, {{"strides", Shape{2, 2}}}},
      {"DeformConv", {x, weight, ones({2, 8, 2, 2}), pair, ones({2, 4, 2, 2})}},
      {"Gemm", {ones({3, 4}), ones({4, 2}), ones({3, 2})}},
      {"MatMul", {x, ones({3, 2})}},
      {"Einsum", {x, ones({3, 2})}, {{"equation", "...ii,ij"}}},
      {"MatMulInteger", {bytes({3, 4}), bytes({4, 2}), bytes({3}), bytes({2})}},
      {"QLinearConv",
       {bytes(x.shape()), one, bytes({}), bytes(weight.shape()), pair, bytes({2}), one, bytes({}),
        ones({2}, DType::kInt32)}},
      {"MaxPool", {x}, window},
      {"LpPool", {x}, window},
      {"GlobalAveragePool", {x}},
      {"MaxUnpool", {x, ones(x.shape(), DType::kInt64)}, window},
      {"Col2Im", {ones({2, 8, 4}), numbers({3, 3}), numbers({2, 2})}},
      {"BatchNormalization", {x, pair, pair, pair, pair}},
      {"InstanceNormalization", {x, pair, pair}},
      {"GroupNormalization", {x, pair, pair}, {{"num_groups", int64_t{2}}}, 18},
      {"LayerNormalization", {x, ones({3}), ones({3})}},
      {"RMSNormalization", {x, ones({3})}},
      {"LRN", {x}, {{"size", int64_t{3}}}},
      {"LogSoftmax", {x}},
      {"Hardmax", {x}},
      {"Resize", {x, {}, floats({1, 1, 2, 2})}},
      {"Resize",
       {x, {}, {}, numbers({2, 2, 5, 2})},
       {{"mode", "cubic"}, {"antialias", int64_t{1}}}},
      {"GridSample", {x, ones({2, 3, 3, 2})}, {{"padding_mode", "reflection"}}},
      {"RoiAlign", {x, Tensor::of<float>({1, 4}, {0, 0, 2, 2}), numbers({1})}},
      {"GRU", {ones({3, 2, 2}), ones({1, 6, 2}), ones({1, 6, 2}), ones({1, 12}), numbers({3, 1})}},
      {"LSTM", {ones({3, 2, 2}), ones({1, 8, 2}), ones({1, 8, 2})}},
      {"DFT", {ones({2, 5, 2}), number(6), number(1)}},
      {"STFT", {ones({2, 9, 1}), number(2), ones({4})}},
      {"MelWeightMatrix", {number(4), number(16), number(100), one, Tensor::scalar(50.0F)}},
  };
}

// Shapes that differ from `shape` in one size, or by one axis.
std::vector<Shape> shapes_near(const Shape& shape) {
  std::vector<Shape> near = {{}, shape};
  near.back().push_back(2);
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    for (const int64_t size : {int64_t{0}, int64_t{1}, shape[axis] + 1}) {
      near.emplace_back(shape)[axis] = size;
    }
    near.push_back(shape);
    near.back().erase(near.back().begin() + axis);
  }
  return near;
}

TEST(LayerOperators, AMisshapenInputIsComputedOrRefusedAsBadInput) {
  for (const Call& valid : valid_calls()) {
    EXPECT_NO_THROW(valid()) << valid.op;
    for (size_t index = 0; index < valid.inputs.size(); ++index) {
      if (!valid.inputs[index].defined()) continue;
      for (const Shape& shape : shapes_near(valid.inputs[index].shape())) {
        Call call = valid;
        call.inputs[index] = ones(shape, valid.inputs[index].dtype());
        try {
          EXPECT_TRUE(call().at(0).defined());
        } catch (const std::exception& error) {
          EXPECT_NE(dynamic_cast<const InputError*>(&error), nullptr)
              << valid.op << " input " << index << to_string(shape) << ": " << error.what();
        }
      }
    }
  }
}

TEST(LayerOperators, RefusalsNameTheCause) {
  const Tensor x = ones({1, 2, 4, 4});
  const Tensor weight = ones({2, 2, 3, 3});
  const Tensors cell = {ones({3, 1, 2}), ones({1, 2, 2}), ones({1, 2, 2})};
  const std::vector<std::pair<Call, std::string>> cases = {
      {{"Conv", {x, weight}, {{"strides", Shape{0, 1}}}}, "'strides' is [0, 1]"},
      {{"Conv", {x, weight}, {{"pads", Shape{1, 1}}}}, "needs 4 values"},
      {{"Conv", {x, weight}, {{"kernel_shape", Shape{2, 2}}}}, "the weight has shape"},
      {{"Conv", {x, weight}, {{"pads", Shape{1, 1, 1, 1}}, {"auto_pad", "VALID"}}}, "auto_pad"},
      {{"ConvTranspose", {x, weight}, {{"pads", Shape{3, 3, 3, 3}}}}, "leaves no output"},
      {{"ConvTranspose", {x, weight}, {{"output_padding", Shape{-1, 0}}}}, "'output_padding'"},
      {{"ConvTranspose", {x, weight}, {{"group", int64_t{-1}}}}, "'group'"},
      {{"MatMulInteger", {bytes({1, 70000}), bytes({70000, 1})}}, "70000 products"},
      {{"Einsum", {x}, {{"equation", "a.b"}}}, "not letters"},
      {{"Einsum", {x}, {{"equation", "abcd->e"}}}, "unknown or repeated 'e'"},
      {{"Resize", {x, {}, floats({1, 1, NAN, 1})}}, "scales must be positive"},
      {{"Resize", {x, {}, floats({1, 1, 1e30F, 1})}}, "axis 2 cannot have size"},
      {{"Resize", {x, {}, floats({1, 1, 2, 2}), numbers({1, 2, 8, 8})}}, "either scales or sizes"},
      {{"RoiAlign", {x, ones({1, 4}), numbers({1})}}, "batch index 1"},
      {{"RoiAlign", {x, Tensor::of<float>({1, 4}, {0, 0, 1e9, 1}), numbers({0})}}, "too many"},
      {{"RNN", {cell[0], cell[1], cell[2], {}, numbers({4})}}, "sequence_lens has 4"},
      {{"RNN", cell, {{"activations", std::vector<std::string>{"Swish"}}}}, "'Swish'"},
      {{"RNN", cell, {{"clip", -1.0F}}}, "'clip'"},
      {{"DFT", {ones({1, 4, 1}), number(-4)}}, "dft_length cannot be -4"},
      {{"STFT", {ones({1, 4, 1}), number(0), ones({2})}}, "frame_step cannot be 0"},
  };
  for (const auto& [call, message] : cases) {
    EXPECT_THAT([&] { call(); }, ThrowsMessage<InputError>(HasSubstr(message))) << call.op;
  }
}

TEST(LayerOperators, GridSampleReadsZeroAtPointsThatAreNotFinite) {
  const Tensor grid = Tensor::of<float>({1, 1, 3, 2}, {NAN, 0, INFINITY, 0, 0, 0});
  const Call call{"GridSample", {ones({1, 1, 2, 2}), grid}};
  EXPECT_THAT(call()[0].to_vector<float>(), testing::ElementsAre(0, 0, 1));
}

TEST(LayerOperators, GroupNormalizationBeforeOpset21ScalesWholeGroups) {
  const Call call{"GroupNormalization",
                  {Tensor::of<float>({1, 4, 1}, {0, 2, 0, 4}), floats({1, 10}), floats({0, 100})},
                  {{"num_groups", int64_t{2}}, {"epsilon", 0.0F}},
                  18};
  EXPECT_THAT(call()[0].to_vector<float>(), testing::ElementsAre(-1, 1, 90, 110));
}

TEST(LayerOperators, ImagesStayChannelsLast) {
  const Tensor x = channels_last(ones({2, 3, 4, 4}));
  const Tensor triple = ones({3});
  for (const Call& call : std::vector<Call>{
           {"Resize", {x, {}, floats({1, 1, 2, 2})}},
           {"Resize", {x, {}, floats({1, 1, 2, 2})}, {{"mode", "linear"}}},
           {"ConvTranspose", {x, ones({3, 3, 2, 2}), triple}},
           {"BatchNormalization", {x, triple, triple, triple, triple}},
           {"InstanceNormalization", {x, triple, triple}},
           {"LRN", {x}, {{"size", int64_t{3}}}},
           {"Softmax", {x}, {{"axis", int64_t{1}}}},
       }) {
    const Tensor y = call()[0];
    EXPECT_EQ(channels_last(y).storage(), y.storage()) << call.op;
  }
}

}  // namespace
}  // namespace wring
