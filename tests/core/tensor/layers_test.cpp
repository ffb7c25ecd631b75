#include "core/tensor/layers.h"

#include <gmock/gmock.h>

#include <cmath>
#include <thread>

#include "core/base/error.h"
#include "core/tensor/counters.h"
#include "core/tensor/math.h"
#include "tests/support/tensors.h"

namespace wring {
namespace {

using test::all_indices;
using test::position_of;
using test::RandomTensors;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;
using Values = std::vector<float>;

class Layers : public test::DeviceTest {
 protected:
  // Small whole numbers, so that every product is exact.
  Tensor any(const Shape& shape) { return random_.view<float>(shape, -4, 4); }

  Shape each_between(size_t count, int64_t lowest, int64_t highest) {
    Shape values(count);
    for (int64_t& value : values) value = random_.between(lowest, highest);
    return values;
  }

  // A window, and an input [N, channels, ...] that it fits.
  std::pair<Window, Shape> any_window(const Shape& kernel, int64_t channels) {
    const size_t axes = kernel.size();
    Window window{each_between(axes, 1, 3), each_between(axes, 1, 2), {}, {}};
    Shape input = {random_.between(1, 2), channels};
    for (size_t axis = 0; axis < axes; ++axis) {
      window.pads_before.push_back(random_.between(0, kernel[axis] - 1));
      window.pads_after.push_back(random_.between(0, kernel[axis] - 1));
      input.push_back((kernel[axis] - 1) * window.dilations[axis] +
                      random_.between(1, axes == 1 ? 20 : 3));
    }
    return {window, input};
  }

  RandomTensors random_{1, device()};
};
WRING_TEST_ON_DEVICES(Layers);

Values values_of(const Tensor& x) { return x.to_vector<float>(); }

Window plain_window(int64_t stride = 1, int64_t padding = 0) {
  return {{stride, stride}, {1, 1}, {padding, padding}, {padding, padding}};
}

Shape tail(const Shape& shape) { return {shape.begin() + 2, shape.end()}; }

// The row-major spatial position that a tap reads, -1 in the padding, or -2 beyond it.
int64_t position_read(const Shape& input, const Window& window, const Shape& place,
                      const Shape& tap) {
  int64_t position = 0;
  bool is_padding = false;
  for (size_t axis = 0; axis < tap.size(); ++axis) {
    const int64_t size = input[axis + 2];
    const int64_t at = place[axis] * window.strides[axis] + tap[axis] * window.dilations[axis] -
                       window.pads_before[axis];
    if (at >= size + window.pads_after[axis]) return -2;
    is_padding = is_padding || at < 0 || at >= size;
    position = position * size + at;
  }
  return is_padding ? -1 : position;
}

// Calls visit(input, weight, output) with the row-major positions of every term of a convolution.
void for_each_term(const Shape& input, const Shape& weight, const Shape& output,
                   const Window& window, const std::function<void(int, int, int)>& visit) {
  const std::vector<Shape> places = all_indices(tail(output));
  const std::vector<Shape> taps = all_indices(tail(weight));
  const int64_t area = element_count(tail(input));
  const int64_t filters_per_group = weight[0] / (input[1] / weight[1]);
  for (size_t place = 0; place < places.size(); ++place) {
    for (size_t tap = 0; tap < taps.size(); ++tap) {
      const int64_t position = position_read(input, window, places[place], taps[tap]);
      for (int64_t plane = 0; position >= 0 && plane < output[0] * output[1]; ++plane) {
        const int64_t filter = plane % output[1];
        const int64_t first = plane / output[1] * input[1] + filter / filters_per_group * weight[1];
        for (int64_t channel = 0; channel < weight[1]; ++channel) {
          visit((first + channel) * area + position,
                (filter * weight[1] + channel) * taps.size() + tap, plane * places.size() + place);
        }
      }
    }
  }
}

Values naive_matmul(const Tensor& a, const Tensor& b, const Shape& shape) {
  const Values left = values_of(a);
  const Values right = values_of(b);
  Values sums;
  for (const Shape& index : all_indices(shape)) {
    Shape in_a = index;
    Shape in_b = index;
    in_a.back() = in_b[index.size() - 2] = 0;
    const float* row = &left[position_of(in_a, a.shape())];
    const float* column = &right[position_of(in_b, b.shape())];
    sums.push_back(0);
    for (int64_t k = 0; k < a.dim(-1); ++k) sums.back() += row[k] * column[k * b.dim(-1)];
  }
  return sums;
}

TEST_P(Layers, MatmulAgreesWithLoopsInAnyLayout) {
  for (int trial = 0; trial < 60; ++trial) {
    const Shape batch = each_between(random_.between(0, 2), 1, 3);
    Shape sizes = each_between(3, 1, trial % 3 == 0 ? 2 : 20);
    if (trial % 4 == 1) sizes[0] += 32;  // many rows have a kernel of their own
    Shape a_shape = batch;
    Shape b_shape = random_.broadcastable_to(batch);
    if (random_.one_in(2)) std::swap(a_shape, b_shape);
    Shape shape = batch;
    a_shape.insert(a_shape.end(), {sizes[0], sizes[1]});
    b_shape.insert(b_shape.end(), {sizes[1], sizes[2]});
    shape.insert(shape.end(), {sizes[0], sizes[2]});
    SCOPED_TRACE(to_string(a_shape) + " by " + to_string(b_shape));
    const Tensor a = any(a_shape);
    const Tensor b = any(b_shape);
    if (random_.one_in(2)) b.freeze();
    const Tensor expected = Tensor::of(shape, naive_matmul(a, b, shape));
    ASSERT_EQ(matmul(a, b).shape(), shape);
    EXPECT_EQ(values_of(matmul(a, b)), values_of(expected));

    const Epilogue epilogue{
        any({sizes[2]}), any(random_.broadcastable_to(shape)), {{MapOp::kRelu}}};
    const Values finished =
        values_of(map(MapOp::kRelu, expected + epilogue.bias + epilogue.residual));
    EXPECT_EQ(values_of(matmul(a, b, epilogue)), finished);
    EXPECT_EQ(values_of(matmul(cast(a, DType::kInt32), cast(b, DType::kInt32), epilogue)),
              finished);
  }
}

TEST_P(Layers, MatmulTakesVectorsEmptyOperandsAndOtherTypes) {
  const Tensor vector = to_device(Tensor::of<float>({1, 2}), device());
  const Tensor matrix = to_device(Tensor::of<float>({2, 2}, {1, 2, 3, 4}), device());
  EXPECT_EQ(values_of(matmul(vector, matrix)), (Values{7, 10}));
  EXPECT_EQ(values_of(matmul(matrix, vector)), (Values{5, 11}));
  EXPECT_EQ(matmul(vector, vector).shape(), Shape{});
  EXPECT_EQ(matmul(any({0, 2}), matrix).shape(), (Shape{0, 2}));
  EXPECT_EQ(values_of(matmul(any({1, 0}), any({0, 2}), {.bias = vector})), (Values{1, 2}));

  const Tensor half = matmul(cast(vector, DType::kFloat16), cast(matrix, DType::kFloat16));
  EXPECT_EQ(half.dtype(), DType::kFloat16);
  EXPECT_EQ(values_of(half), (Values{7, 10}));
  const Tensor large = Tensor::of<int64_t>({(int64_t{1} << 31) + 1});
  EXPECT_EQ(matmul(large, large).item<int64_t>(), (int64_t{1} << 62) + (int64_t{1} << 32) + 1);
}

TEST_P(Layers, EveryActivationOfAProductIsThatOfMap) {
  const Tensor b = any({4, 19});
  for (const Tensor& a : {any({5, 4}) * 0.3, any({40, 4}) * 0.3}) {
    for (const MapOp op : {MapOp::kRelu, MapOp::kLeakyRelu, MapOp::kClamp, MapOp::kAffine,
                           MapOp::kSigmoid, MapOp::kTanh, MapOp::kGelu, MapOp::kGeluTanh,
                           MapOp::kSwish, MapOp::kHardSigmoid, MapOp::kHardSwish, MapOp::kElu}) {
      for (const MapScalars scalars : {MapScalars{0.25, 0.5}, MapScalars{2, -1}}) {
        EXPECT_THAT(values_of(matmul(a, b, {.activation = {{op, scalars}}})),
                    Pointwise(FloatNear(1e-5), values_of(map(op, matmul(a, b), scalars))))
            << "function " << static_cast<int>(op);
      }
    }
  }
}

TEST_P(Layers, ConvAndItsGradientAgreeWithLoops) {
  struct Channels {
    int64_t groups, inputs, outputs;  // in each group
  };
  const std::vector<Channels> cases = {{1, 3, 8}, {1, 1, 1}, {1, 9, 17}, {8, 1, 1},
                                       {5, 1, 1}, {3, 1, 2}, {2, 8, 8},  {2, 3, 2}};
  for (size_t trial = 0; trial < 48; ++trial) {
    const auto [groups, inputs, outputs] = cases[trial % cases.size()];
    Shape filters = each_between(1 + trial % 3, 1, 3);
    const auto [window, input] = any_window(filters, groups * inputs);
    filters.insert(filters.begin(), {groups * outputs, inputs});
    SCOPED_TRACE(to_string(input) + " by " + to_string(filters));
    const Tensor x = any(input);
    const Tensor weight = any(filters);
    const Tensor y = conv(x, weight, window, groups);
    const Tensor gradient = any(y.shape());

    Values forward(y.size());
    Values backward(x.size());
    for_each_term(input, filters, y.shape(), window,
                  [&, xs = values_of(x), weights = values_of(weight),
                   gradients = values_of(gradient)](int from, int by, int to) {
                    forward[to] += xs[from] * weights[by];
                    backward[from] += gradients[to] * weights[by];
                  });
    EXPECT_EQ(values_of(y), forward);
    EXPECT_EQ(channels_last(y).storage(), y.storage());
    EXPECT_EQ(values_of(conv_grad_input(gradient, weight, window, groups, input)), backward);

    const Epilogue epilogue{any({y.dim(1)}), gradient, {{MapOp::kClamp, {-9, 6}}}};
    const Tensor sum = y + along_axis(epilogue.bias, 1, y.rank()) + gradient;
    EXPECT_EQ(values_of(conv(x, weight, window, groups, epilogue)),
              values_of(map(MapOp::kClamp, sum, {-9, 6})));
  }
}

// On the CPU, frozen weights of these sizes take Winograd's algorithm, and others the direct one.
TEST_P(Layers, FreezingAWideKernelChangesOnlyRounding) {
  for (int trial = 0; trial < 16; ++trial) {
    const Shape input = {random_.between(1, 3), 8 * random_.between(4, 6), random_.between(9, 30),
                         random_.between(9, 30)};
    const Window window{{1, 1}, {1, 1}, each_between(2, 0, 3), each_between(2, 0, 3)};
    const Tensor x = any(input);
    const Tensor weight = any({8 * random_.between(4, 6), input[1], 3, 3});
    SCOPED_TRACE(to_string(input) + " by " + to_string(weight.shape()));
    Epilogue epilogue;
    if (trial % 2 == 1) epilogue.bias = any({weight.dim(0)});
    if (trial / 2 % 2 == 1) epilogue.residual = any(conv(x, weight, window, 1).shape());
    if (trial / 4 % 2 == 1) epilogue.activation = {MapOp::kLeakyRelu, {0.5}};
    const Values exact = values_of(conv(x, weight, window, 1, epilogue));

    weight.freeze();
    set_cpu_threads(1 + trial / 8);
    const Values rounded = values_of(conv(x, weight, window, 1, epilogue));
    set_cpu_threads(1);
    EXPECT_THAT(rounded, Pointwise(FloatNear(1e-5F * std::ranges::max(exact)), exact));
    if (GetParam() == "cpu") {
      EXPECT_NE(rounded, exact) << "the direct algorithm was used";
    }
  }
}

TEST_P(Layers, WindowsCountTheirPlaces) {
  const Window window{{2}, {2}, {1}, {0}};
  EXPECT_EQ(windowed_shape({1, 1, 9}, {3}, window), (Shape{1, 1, 3}));
  EXPECT_EQ(windowed_shape({1, 1, 9}, {3}, window, true), (Shape{1, 1, 4}));
  // A third window would start in the padding.
  EXPECT_EQ(windowed_shape({1, 1, 4}, {2}, {{2}, {1}, {0}, {1}}, true), (Shape{1, 1, 2}));
}

TEST_P(Layers, OnlyAnUnsharedResidualIsOverwritten) {
  const Tensor x = any({1, 8, 4, 4});
  const Tensor weight = any({8, 8, 1, 1});
  Tensor residual = conv(x, weight, plain_window(), 1);
  const Values once = values_of(residual);
  const Values twice = values_of(conv(x, weight, plain_window(), 1, {.residual = residual}));
  EXPECT_EQ(values_of(residual), once);
  const void* memory = residual.address();
  const Tensor in_place = conv(x, weight, plain_window(), 1, {.residual = std::move(residual)});
  EXPECT_EQ(in_place.address(), memory);
  EXPECT_EQ(values_of(in_place), twice);
}

TEST_P(Layers, ViewsOfOneFrozenWeightArePackedApart) {
  const Tensor weights = row_major(any({2, 16, 16})) + 0;
  const Tensor x = any({4, 16});
  const Tensor first = squeeze(slice(weights, 0, 0, 1), 0);
  weights.freeze();
  for (const Tensor& view : {first, swap_axes(first, 0, 1), squeeze(slice(weights, 0, 1, 1), 0)}) {
    EXPECT_EQ(values_of(matmul(x, view)), naive_matmul(x, view, {4, 16}));
  }
}

TEST_P(Layers, AWeightThatIsNotFrozenMayChange) {
  const Tensor x = full({1, 8, 2, 2}, 1, DType::kFloat32, device());
  const Tensor weight = full({1, 8, 2, 2}, 1, DType::kFloat32, device());
  EXPECT_EQ(conv(x, weight, plain_window(), 1).item<float>(), 32);
  assign(weight, Tensor::scalar(2.0F));
  EXPECT_EQ(conv(x, weight, plain_window(), 1).item<float>(), 64);
}

// A strided, a depthwise and a residual convolution, a pool and a classifier, with frozen weights.
std::function<Values()> small_network(Device& device, DType dtype) {
  Tensors tensors;
  for (const Shape& shape :
       std::vector<Shape>{{2, 3, 18, 18}, {16, 3, 3, 3}, {16, 1, 3, 3}, {16, 16, 1, 1}, {16, 10}}) {
    tensors.push_back(cast(random_uniform(shape, tensors.size(), device) + -0.5, dtype));
    tensors.back().freeze();
  }
  return [tensors] {
    const Tensor stem = conv(tensors[0], tensors[1], plain_window(2, 1), 1);
    Tensor y = conv(stem, tensors[2], plain_window(1, 1), 16, {.activation = {{MapOp::kRelu}}});
    y = conv(y, tensors[3], plain_window(), 1, {.residual = stem});
    y = pool(y, {PoolOp::kMax, {9, 9}, plain_window()});
    return values_of(softmax(matmul(reshape(y, {2, 16}), tensors[4]), 1));
  };
}

TEST_P(Layers, ASecondRunSetsNothingUp) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
    const auto run = small_network(device(), dtype);
    const int64_t packed_before = layer_counters.packed_weights;
    const Values first = run();
    const int64_t plans = layer_counters.plans;
    const int64_t copies = layer_counters.layout_copies;
    EXPECT_EQ(run(), first);
    EXPECT_EQ(layer_counters.plans, plans);
    // A GPU's layout is that which the depthwise, pointwise and classifier weights have already.
    // The emulated one's convolutions are the CPU's, which count their own packing on each run.
    if (GetParam() != "emulated") {
      EXPECT_EQ(layer_counters.packed_weights, packed_before + (GetParam() == "cpu" ? 4 : 1));
    }
    EXPECT_EQ(layer_counters.layout_copies, copies + 1);  // of the row-major input
  }
}

TEST_P(Layers, ThreadsShareWeightsAndGetTheSameBits) {
  const auto run = small_network(device(), DType::kFloat32);
  std::vector<Values> results(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (Values& result : results) threads.emplace_back([&] { result = run(); });
  }
  EXPECT_THAT(results, testing::Each(run()));
  set_cpu_threads(3);
  const Values spread = run();
  set_cpu_threads(1);
  EXPECT_THAT(spread, Pointwise(FloatNear(1e-5), results[0]));
}

struct Pooled {
  Values maxima, averages, averages_with_padding;
  std::vector<int64_t> positions;
};

Pooled naive_pool(const Tensor& x, const Pooling& pooling, const Shape& shape) {
  const Values values = values_of(x);
  const std::vector<Shape> taps = all_indices(pooling.kernel);
  Pooled pooled;
  for (const Shape& index : all_indices(shape)) {
    const float* plane = &values[(index[0] * shape[1] + index[1]) * element_count(tail(x.shape()))];
    int64_t best = -1;
    float sum = 0;
    float inside = 0;
    float padded = 0;
    for (const Shape& tap : taps) {
      const int64_t position = position_read(x.shape(), pooling.window, tail(index), tap);
      if (position >= -1) ++padded;
      if (position < 0) continue;
      ++inside;
      sum += plane[position];
      if (best < 0 || plane[position] > plane[best]) best = position;
    }
    pooled.maxima.push_back(plane[best]);
    pooled.positions.push_back(best);
    pooled.averages.push_back(sum / inside);
    pooled.averages_with_padding.push_back(sum / padded);
  }
  return pooled;
}

TEST_P(Layers, PoolsAgreeWithLoops) {
  for (int trial = 0; trial < 36; ++trial) {
    const Shape kernel = each_between(1 + trial % 3, 1, 3);
    const auto [window, input] = any_window(kernel, random_.between(1, 9));
    SCOPED_TRACE(to_string(input) + " by " + to_string(kernel));
    const Tensor x = any(input);
    Pooling pooling{PoolOp::kMax, kernel, window, random_.one_in(2)};
    Tensor positions;
    const Tensor maxima = pool(x, pooling, &positions);
    const Pooled expected = naive_pool(x, pooling, maxima.shape());
    EXPECT_EQ(values_of(maxima), expected.maxima);
    EXPECT_EQ(positions.to_vector<int64_t>(), expected.positions);
    EXPECT_EQ(values_of(pool(cast(x, DType::kInt8), pooling)), expected.maxima);
    pooling.op = PoolOp::kAverage;
    EXPECT_EQ(values_of(pool(x, pooling)), expected.averages);
    pooling.op = PoolOp::kAverageWithPadding;
    EXPECT_EQ(values_of(pool(x, pooling)), expected.averages_with_padding);
  }
}

TEST_P(Layers, MaxPoolKeepsANan) {
  const Tensor x = to_device(Tensor::of<float>({1, 1, 1, 3}, {1, NAN, 2}), device());
  Tensor position;
  EXPECT_TRUE(std::isnan(pool(x, {PoolOp::kMax, {1, 3}, plain_window()}, &position).item<float>()));
  EXPECT_EQ(position.item<int64_t>(), 1);
}

TEST_P(Layers, SoftmaxAgreesWithItsFormula) {
  for (int trial = 0; trial < 20; ++trial) {
    const Tensor x = any(random_.shape(1));
    const int64_t axis = random_.between(-x.rank(), x.rank() - 1);
    const Tensor powers = map(MapOp::kExp, cast(x, DType::kFloat64));
    // Adding 1000 overflows unless the maximum is taken off first.
    EXPECT_THAT(
        values_of(softmax(x + 1000, axis)),
        Pointwise(FloatNear(1e-6), values_of(powers / reduce(ReduceOp::kSum, powers, {axis}))));
  }
}

TEST_P(Layers, LayerNormAgreesWithItsFormula) {
  for (int trial = 0; trial < 20; ++trial) {
    const Tensor x = any(random_.shape(1));
    const Tensor scale = trial % 2 == 0 ? any({x.dim(-1)}) : Tensor();
    const Tensor bias = trial % 4 < 2 ? any({x.dim(-1)}) : Tensor();
    Tensor expected = x - mean(x, {-1});
    expected = expected / map(MapOp::kSqrt, mean(expected * expected, {-1}) + 0.5);
    if (scale.defined()) expected = expected * scale;
    if (bias.defined()) expected = expected + bias;
    EXPECT_THAT(values_of(layer_norm(x, scale, bias, 0.5)),
                Pointwise(FloatNear(1e-5), values_of(expected)));
  }
}

TEST_P(Layers, EmptyBatchesPassThrough) {
  const Tensor x = any({0, 2, 4, 4});
  const Tensor weight = any({3, 2, 3, 3});
  EXPECT_EQ(conv(x, weight, plain_window(), 1).shape(), (Shape{0, 3, 2, 2}));
  EXPECT_EQ(conv_grad_input(any({0, 3, 2, 2}), weight, plain_window(), 1, x.shape()).size(), 0);
  EXPECT_EQ(pool(x, {PoolOp::kMax, {2, 2}, plain_window(2)}).shape(), (Shape{0, 2, 2, 2}));
  EXPECT_EQ(softmax(x, 1).shape(), x.shape());
  EXPECT_EQ(layer_norm(x, {}, {}, 1).shape(), x.shape());
}

TEST_P(Layers, ArgumentsThatDoNotFitAreNamed) {
  const Tensor x = any({1, 2, 4, 4});
  const Tensor weight = any({3, 2, 3, 3});
  const Window window = plain_window();
  const std::vector<std::pair<std::function<Tensor()>, std::string>> cases = {
      {[&] { return matmul(x, weight); }, "shapes [1, 2, 4, 4] and [3, 2, 3, 3]"},
      {[&] { return matmul(x, cast(x, DType::kInt32)); }, "not float32 and int32"},
      {[&] { return conv(x, weight, window, 2); }, "in 2 groups"},
      {[&] { return conv(x, weight, window, 0); }, "in 0 groups"},
      {[&] { return conv(x, weight, plain_window(0), 1); }, "strides [0, 0]"},
      {[&] { return conv(x, weight, plain_window(1, -1), 1); }, "pads [-1, -1]"},
      {[&] { return conv(x, any({3, 2, 5, 1}), window, 1); }, "spans 5"},
      {[&] { return conv(x, weight, window, 1, {.bias = any({2})}); }, "needs shape [3]"},
      {[&] { return conv_grad_input(x, weight, window, 1, x.shape()); }, "from [1, 3, 2, 2]"},
      {[&] { return pool(x, {PoolOp::kMax, {2}, window}); }, "each spatial axis"},
      {[&] { return softmax(cast(x, DType::kInt64), 0); }, "not int64"},
      {[&] { return layer_norm(x, any({3}), {}, 1); }, "scale has shape [3]"},
  };
  for (const auto& [call, message] : cases) {
    EXPECT_THAT(call, ThrowsMessage<InputError>(HasSubstr(message)));
  }
}

}  // namespace
}  // namespace wring
