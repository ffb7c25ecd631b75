// What only a device other than the CPU can get wrong: agreement with it, and large launches.
#include <gmock/gmock.h>

#include <cmath>

#include "core/base/error.h"
#include "core/tensor/cuda/gpu.h"
#include "core/tensor/functors.h"
#include "core/tensor/precision.h"
#include "tests/support/tensors.h"

namespace wring {
namespace {

using testing::FloatNear;
using testing::Pointwise;

class AgainstCpu : public test::DeviceTest {
 protected:
  static Tensor there(const Tensor& x) { return to_device(x, device()); }
  static Tensor centered(const Shape& shape, uint64_t seed, double width = 2) {
    return (random_uniform(shape, seed) + -0.5) * width;
  }
};
INSTANTIATE_TEST_SUITE_P(Devices, AgainstCpu, testing::Values("emulated", "cuda"),
                         [](const auto& test) { return test.param; });

// The rest of the float32 functions are wring's own, and must agree to the bit.
bool calls_a_math_library(MapOp op, DType dtype) {
  const bool is_trigonometric = op >= MapOp::kSin && op <= MapOp::kAtanh && op != MapOp::kTanh;
  return dtype == DType::kFloat64 || is_trigonometric || op == MapOp::kPow;
}

// How many inputs the function takes, and of which types.
std::pair<int, std::vector<DType>> signature_of(MapOp op) {
  int count = 0;
  std::vector<DType> types;
  scalar::visit_map_function(op, [&]<typename Function>(Function) {
    count = Function::kInputs;
    if (scalar::contains<float>(Function::kDomain)) types = {DType::kFloat32, DType::kFloat64};
    if (scalar::contains<uint8_t>(Function::kDomain)) types = {DType::kBool};
    if (scalar::contains<int64_t>(Function::kDomain)) {
      types.insert(types.end(), {DType::kInt64, DType::kUInt64});
    }
  });
  return {count, types};
}

TEST_P(AgainstCpu, EveryFunctionInEveryType) {
  for (int code = 0; code < kMapOpCount; ++code) {
    const auto op = static_cast<MapOp>(code);
    const auto [count, types] = signature_of(op);
    for (const DType dtype : count > 0 ? types : std::vector<DType>()) {
      Tensors inputs;
      for (int i = 0; i < count; ++i)
        inputs.push_back(cast(centered({301}, code * 4 + i, 12), dtype));
      const auto expected = map_list(op, inputs, {-3, 5}).to_vector<double>();
      for (Tensor& input : inputs) input = there(input);
      const auto actual = map_list(op, inputs, {-3, 5}).to_vector<double>();
      const double tolerance = calls_a_math_library(op, dtype) ? 1e-6 : 0;
      for (size_t i = 0; i < actual.size(); ++i) {
        ASSERT_TRUE(actual[i] == expected[i] ||
                    (std::isnan(actual[i]) && std::isnan(expected[i])) ||
                    std::abs(actual[i] - expected[i]) <= tolerance * std::abs(expected[i]))
            << "function " << code << " in " << name_of(dtype) << ": " << actual[i] << " is not "
            << expected[i];
      }
    }
  }
}

TEST_P(AgainstCpu, MoreAxesThanAKernelTakes) {
  const Tensor x = centered({2, 3, 2, 3, 2, 3, 2, 3, 2}, 1);
  const std::vector<int64_t> reversed = {8, 7, 6, 5, 4, 3, 2, 1, 0};
  EXPECT_EQ(permute(there(x), reversed).to_vector<float>(),
            permute(x, reversed).to_vector<float>());
}

TEST_P(AgainstCpu, ArgMaxOfLongAxesFindsTheFirstOfEqualMaxima) {
  const Tensor x = map(MapOp::kFloor, centered({3, 9000, 5}, 1, 600));
  EXPECT_EQ(reduce(ReduceOp::kArgMax, there(x), {1}).to_vector<int64_t>(),
            reduce(ReduceOp::kArgMax, x, {1}).to_vector<int64_t>());
}

TEST_P(AgainstCpu, HistogramsOfMillionsAtAnyAlignment) {
  const Tensor magnitudes = map(MapOp::kExp, centered({3000001}, 1, 60));
  const Tensor x = map(MapOp::kClamp, centered({3000001}, 2), {-0.5, 0}) * magnitudes +
                   map(MapOp::kRelu, centered({3000001}, 2) + -0.5) * magnitudes;
  const Tensor copy = there(x);
  const auto expected = host().make_histogram();
  const auto actual = device().make_histogram();
  for (const int64_t start : {0, 1}) {
    expected->add(slice(x, 0, start, x.size() - start));
    actual->add(slice(copy, 0, start, x.size() - start));
  }
  EXPECT_TRUE(actual->read() == expected->read());
}

TEST_P(AgainstCpu, UploadsKeepTheirOrderWhenTheirSourceIsReused) {
  for (const int64_t count : {3, 1300001}) {
    const int64_t uploads = count < 100 ? 1200 : 20;  // more than there are pinned buffers
    Tensor source = Tensor::empty({count}, DType::kFloat32);
    Tensor total = full({count}, 0, DType::kFloat32, device());
    for (int64_t i = 1; i <= uploads; ++i) {
      assign(source, Tensor::scalar(static_cast<float>(i)));
      total = std::move(total) + source;
    }
    EXPECT_EQ(std::ranges::count(total.to_vector<float>(), uploads * (uploads + 1) / 2), count);
  }
}

TEST_P(AgainstCpu, PaddingBeyondTheKernel) {
  const Tensor x = centered({2, 4, 5, 5}, 1);
  for (const int64_t size : {1, 2}) {
    const Tensor weight = centered({6, 4, size, size}, 2);
    const Window window{{1, 1}, {1, 1}, {3, 2}, {3, 4}};
    const Tensor y = conv(x, weight, window, 1);
    EXPECT_THAT(conv(there(x), weight, window, 1).to_vector<float>(),
                Pointwise(FloatNear(1e-5), y.to_vector<float>()));
    EXPECT_THAT(conv_grad_input(there(y), weight, window, 1, x.shape()).to_vector<float>(),
                Pointwise(FloatNear(1e-4),
                          conv_grad_input(y, weight, window, 1, x.shape()).to_vector<float>()));
    EXPECT_THAT(conv_grad_weight(there(x), y, window, 1, weight.shape()).to_vector<float>(),
                Pointwise(FloatNear(1e-4),
                          conv_grad_weight(x, y, window, 1, weight.shape()).to_vector<float>()));
  }
}

TEST_P(AgainstCpu, GradientsOfWeightsAndOfPools) {
  test::RandomTensors random(1, host());
  for (size_t trial = 0; trial < 18; ++trial) {
    const auto each_between = [&](int64_t lowest, int64_t highest) {
      Shape values(1 + trial % 3);
      for (int64_t& value : values) value = random.between(lowest, highest);
      return values;
    };
    const Window window{each_between(1, 3), each_between(1, 2), each_between(0, 2),
                        each_between(0, 2)};
    Pooling pooling{PoolOp::kMax, each_between(1, 3), window, random.one_in(2)};
    Shape shape = each_between(5, 8);
    shape.insert(shape.begin(), {2, 4});
    const Tensor x = random.view<float>(shape, -4, 4);

    const int64_t groups = int64_t{1} << random.between(0, 2);
    Shape filters = pooling.kernel;
    filters.insert(filters.begin(), {8, 4 / groups});
    const Tensor y = conv(x, random.view<float>(filters, -2, 2), window, groups);
    EXPECT_EQ(conv_grad_weight(there(x), y, window, groups, filters).to_vector<float>(),
              conv_grad_weight(x, y, window, groups, filters).to_vector<float>());

    Tensor indices;
    const Tensor gradient = centered(pool(x, pooling, &indices).shape(), trial);
    for (const PoolOp op : {PoolOp::kMax, PoolOp::kAverage, PoolOp::kAverageWithPadding}) {
      pooling.op = op;
      EXPECT_EQ(pool_grad(there(gradient), indices, pooling, shape).to_vector<float>(),
                pool_grad(gradient, indices, pooling, shape).to_vector<float>());
    }
  }
}

TEST(Gpu, Tf32IsUsedOnlyWhenAskedFor) {
  try {
    open_gpu(0, false);
  } catch (const InputError& obstacle) {
    GTEST_SKIP() << obstacle.what();
  }
  const Tensor x = random_uniform({8, 64, 32, 32}, 1) + -0.5;
  for (const int64_t size : {1, 3}) {  // cuBLAS, then cuDNN
    const Tensor weight = random_uniform({64, 64, size, size}, 2) + -0.5;
    const Window window{{1, 1}, {1, 1}, {0, 0}, {0, 0}};
    const auto worst_error = [&](bool tf32) {
      const Tensor y = conv(to_device(x, *open_gpu(0, tf32).device), weight, window, 1);
      const Tensor errors = map(MapOp::kAbs, y - conv(x, weight, window, 1));
      return reduce(ReduceOp::kMax, errors, all_axes(errors)).item<float>();
    };
    EXPECT_LT(worst_error(false), 5e-5) << size;
    EXPECT_GT(worst_error(true), 2e-4) << "which needs a GPU with TF32; kernel size " << size;
    EXPECT_LT(worst_error(true), 2e-2) << size;
    const WithoutTf32 exact_products;
    EXPECT_EQ(worst_error(true) < 5e-5, size == 1);
  }
}

}  // namespace
}  // namespace wring
