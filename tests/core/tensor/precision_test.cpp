#include "core/tensor/precision.h"

#include <gmock/gmock.h>

#include <thread>

#include "core/tensor/autodiff.h"
#include "core/tensor/counters.h"
#include "core/tensor/layers.h"
#include "core/tensor/math.h"
#include "tests/support/tensors.h"

namespace wring {
namespace {

// Whole numbers of ten bits, of which bfloat16 keeps eight. Their products' sums are exact.
class Precisions : public test::DeviceTest {
 protected:
  Tensor fine(const Shape& shape) { return random_.view<float>(shape, -600, 600); }

  static Tensor coarse(const Tensor& x) { return cast(cast(x, DType::kBFloat16), DType::kFloat32); }

  static void expect_equal(const Tensor& actual, const Tensor& expected) {
    ASSERT_EQ(actual.dtype(), DType::kFloat32);
    ASSERT_EQ(actual.shape(), expected.shape());
    EXPECT_EQ(actual.to_vector<float>(), expected.to_vector<float>());
  }

  // The result, and the gradients of both operands for `pull`.
  using Product = std::function<Tensor(const Tensor&, const Tensor&)>;
  static Tensors differentiate(const Product& product, const Tensors& operands,
                               const Tensor& pull) {
    const Tensors leaves{track(operands[0]), track(operands[1])};
    const Tensor result = product(leaves[0], leaves[1]);
    Tensors all{{}, {}, detach(result)};
    backward(reduce(ReduceOp::kSum, result * pull, all_axes(result)), leaves,
             [&](size_t leaf, Tensor gradient) { all[leaf] = std::move(gradient); });
    return all;
  }

  void expect_rounded_operands(const Product& product, const Shape& left, const Shape& right,
                               bool rounds_results = false) {
    const Tensor a = fine(left);
    const Tensor b = fine(right);
    const Tensor pull = fine(product(a, b).shape());
    Tensors expected = differentiate(product, {coarse(a), coarse(b)}, coarse(pull));
    ASSERT_NE(product(a, b).to_vector<float>(), expected.back().to_vector<float>());
    if (rounds_results) std::ranges::transform(expected, expected.begin(), coarse);
    const PrecisionScope narrow(Precision::kBFloat16);
    expect_equal(product(a, b), expected.back());
    const Tensors actual = differentiate(product, {a, b}, pull);
    for (size_t at = 0; at < actual.size(); ++at) expect_equal(actual[at], expected[at]);
  }

  test::RandomTensors random_{1, device()};
};
WRING_TEST_ON_DEVICES(Precisions);

TEST_P(Precisions, BFloat16RoundsOnlyTheOperandsOfAProductAndOfItsGradients) {
  const auto product = [](const Tensor& a, const Tensor& b) { return matmul(a, b); };
  expect_rounded_operands(product, {7, 33}, {33, 18});
  expect_rounded_operands(product, {2, 5, 16}, {16, 3});
  expect_rounded_operands(product, {2, 3, 4, 20}, {2, 3, 20, 5});
}

TEST_P(Precisions, AShallowProductStaysExact) {
  const Tensor frequencies = fine({1, 32, 1});
  const Tensor positions = fine({1, 1, 40});
  const Tensor angles = matmul(frequencies, positions);
  const PrecisionScope narrow(Precision::kBFloat16);
  expect_equal(matmul(frequencies, positions), angles);
  expect_equal(detach(matmul(track(frequencies), positions)), angles);
}

TEST(Multiply, KeepsNoCopyOfAFrozenOperand) {
  const Tensor rows = full({64, 256}, 1, DType::kFloat32);
  rows.freeze();
  for (const Precision precision : {Precision::kFloat32, Precision::kBFloat16}) {
    const auto count_packings = [&] {
      const int64_t before = layer_counters.packed_weights;
      multiply(swap_axes(rows, 0, 1), rows, precision);
      return layer_counters.packed_weights - before;
    };
    const int64_t at_first = count_packings();
    EXPECT_EQ(count_packings(), at_first);
  }
}

// cuDNN sums in float32 too, but then rounds the result.
TEST_P(Precisions, BFloat16RoundsTheOperandsOfAConvolutionAndOfItsGradients) {
  for (const int64_t stride : {1, 2}) {
    const Window window{{stride, stride}, {1, 1}, {1, 1}, {1, 1}};
    expect_rounded_operands(
        [&](const Tensor& x, const Tensor& weight) { return conv(x, weight, window, 1); },
        {2, 3, 4, 4}, {4, 3, 3, 3}, &device() != &host());
  }
}

TEST_P(Precisions, PartsOfMatricesAreMultipliedAndAdded) {
  for (const Precision precision : {Precision::kFloat32, Precision::kBFloat16}) {
    const auto rounded = [&](const Tensor& x) { return cast(x, operand_type(precision)); };
    const Tensor whole = row_major(rounded(fine({20, 40})));
    const Tensor a = swap_axes(slice(whole, 1, 3, 9), 0, 1);
    const Tensor b = slice(whole, 1, 16, 17);
    const Tensor expected = matmul(cast(a, DType::kFloat32), cast(b, DType::kFloat32));
    const Tensor sum = multiply(a, b, precision);
    expect_equal(sum, expected);
    add_product(sum, a, b, precision);
    expect_equal(sum, expected * 2);
  }
}

TEST(SteadyKernels, GiveTheSameBitsOnAnyThreads) {
  test::RandomTensors random(2, host());
  const auto any = [&](const Shape& shape) {
    return random.view<float>(shape, -999, 999) * 0.0137;
  };
  const Tensor a = any({600, 700});
  const Tensor b = any({700, 530});
  const Tensor image = any({2, 16, 12, 12});
  const Tensor weight = any({16, 16, 3, 3});
  const Window window{{1, 1}, {1, 1}, {1, 1}, {1, 1}};
  const auto compute = [&](int threads, Precision precision) {
    std::vector<std::vector<float>> results;
    std::jthread([&] {
      const SteadyKernels steady;
      const PrecisionScope products(precision);
      set_cpu_threads(threads);
      for (const Tensor& result :
           {matmul(a, b), matmul(swap_axes(a, 0, 1), a), conv(image, weight, window, 1),
            conv_grad_weight(image, image, window, 1, weight.shape()),
            reduce(ReduceOp::kSum, a, {0}), reduce(ReduceOp::kSum, a, {0, 1})}) {
        results.push_back(result.to_vector<float>());
      }
    }).join();
    return results;
  };
  for (const Precision precision : {Precision::kFloat32, Precision::kBFloat16}) {
    const auto expected = compute(1, precision);
    for (const int threads : {2, 3}) EXPECT_TRUE(compute(threads, precision) == expected);
  }
}

}  // namespace
}  // namespace wring
