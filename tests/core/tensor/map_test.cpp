#include <bit>
#include <cmath>
#include <cstring>
#include <thread>

#include "core/base/error.h"
#include "core/tensor/cpu/threads.h"
#include "core/tensor/math.h"
#include "tests/support/tensors.h"

namespace wring::test {
namespace {

using Floats = std::vector<float>;
constexpr float kInfinity = INFINITY;

class Map : public DeviceTest {
 protected:
  template <typename T>
  static Tensor list(const std::vector<T>& values) {
    return to_device(Tensor::of(values), device());
  }

  template <typename T>
  static std::vector<T> apply(MapOp op, const std::vector<T>& x, const std::vector<T>& y) {
    return elements<T>(map(op, list(x), list(y)));
  }

  // The inputs are moved in, so some are overwritten.
  template <typename T>
  void expect_multiply_add(const Shape& shape) {
    Tensors inputs;
    std::vector<std::vector<T>> values;
    for (int i = 0; i < 3; ++i) {
      inputs.push_back(random_.view<T>(i == 1 ? shape : random_.broadcastable_to(shape)));
      values.push_back(elements<T>(inputs.back()));
    }
    std::vector<T> expected;
    for (const Shape& index : all_indices(shape)) {
      const auto at = [&](int i) { return values[i][position_of(index, inputs[i].shape())]; };
      expected.push_back(static_cast<T>(at(0) * at(1) + at(2)));
    }
    const Tensor result =
        map(MapOp::kMultiplyAdd, std::move(inputs[0]), std::move(inputs[1]), std::move(inputs[2]));
    ASSERT_EQ(result.shape(), shape);
    ASSERT_EQ(elements<T>(result), expected) << to_string(shape);
  }

  RandomTensors random_{2, device()};
};
WRING_TEST_ON_DEVICES(Map);

TEST_P(Map, BroadcastsOverAnyStrides) {
  for (int trial = 0; trial < 80; ++trial) {
    expect_multiply_add<float>(random_.shape());
    expect_multiply_add<double>(random_.shape());
    expect_multiply_add<int8_t>(random_.shape());
  }
  for (const Shape& shape :
       {Shape{4500}, Shape{3, 2100}, Shape{2, 40, 70}, Shape{900, 3}, Shape{3, 0}}) {
    for (int trial = 0; trial < 4; ++trial) expect_multiply_add<float>(shape);
  }
}

TEST_P(Map, OverwritesOnlyWhatNobodyElseSees) {
  Tensor x = list<float>({-1, 2});
  const void* address = x.address();
  EXPECT_NE(map(MapOp::kRelu, x).address(), address);
  EXPECT_EQ(elements<float>(x), (Floats{-1, 2}));
  x = Tensor::scalar(1.0F) - std::move(x);
  EXPECT_EQ(x.address(), address);
  x.freeze();
  EXPECT_NE(map(MapOp::kRelu, std::move(x)).address(), address);

  Tensor repeated = broadcast_to(list<float>({1}), {3});
  EXPECT_EQ(elements<float>(std::move(repeated) + list<float>({1, 2, 3})), (Floats{2, 3, 4}));
}

// Every exponent and sign, the range where activations bend, and the special values.
Floats sample_floats() {
  Floats samples = {0.0F, -0.0F, kInfinity, -kInfinity, NAN, 88.72F, 88.73F, -103.9F};
  for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 200003) {
    samples.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
  for (int step = -12000; step <= 12000; ++step) samples.push_back(static_cast<float>(step) / 997);
  return samples;
}

struct Accuracy {
  MapOp op;
  double (*exact)(double);
  double ulps;
  double absolute = 0;
};

TEST_P(Map, Float32FunctionsAreAccurate) {
  const Floats samples = sample_floats();
  const std::vector<Accuracy> table = {
      {MapOp::kExp, [](double x) { return std::exp(x); }, 2},
      {MapOp::kLog, [](double x) { return std::log(x); }, 4},
      {MapOp::kErf, [](double x) { return std::erf(x); }, 8},
      {MapOp::kTanh, [](double x) { return std::tanh(x); }, 8},
      {MapOp::kSigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }, 4, 1e-38},
      {MapOp::kSoftplus, [](double x) { return x > 40 ? x : std::log1p(std::exp(x)); }, 4},
      {MapOp::kGelu, [](double x) { return x / 2 * std::erfc(-x / std::sqrt(2)); }, 4, 1.5e-6},
      {MapOp::kRound, [](double x) { return std::nearbyint(x); }, 0},
      {MapOp::kFloor, [](double x) { return std::floor(x); }, 0},
      {MapOp::kRelu, [](double x) { return x < 0 ? 0 : x; }, 0},
  };
  for (const auto& [op, exact, ulps, absolute] : table) {
    const Floats results = map(op, list(samples)).to_vector<float>();
    for (size_t i = 0; i < samples.size(); ++i) {
      const double expected = exact(samples[i]);
      const float size = std::abs(static_cast<float>(expected));
      const double allowed = ulps * (std::nextafter(size, kInfinity) - size) + absolute;
      const bool agrees = results[i] == static_cast<float>(expected) ||
                          std::abs(results[i] - expected) <= allowed ||
                          (std::isnan(expected) && std::isnan(results[i]));
      ASSERT_TRUE(agrees) << "op " << static_cast<int>(op) << " of " << samples[i] << " is "
                          << results[i] << ", off by " << results[i] - expected;
    }
  }
}

TEST_P(Map, MinAndMaxPropagateNan) {
  for (const MapOp op : {MapOp::kMin, MapOp::kMax}) {
    for (const float value : apply<float>(op, {NAN, 1}, {1, NAN})) EXPECT_TRUE(std::isnan(value));
  }
}

TEST_P(Map, FakeQuantizationRoundsTiesToEvenAndSaturates) {
  const Tensor x = list<float>({0.25F, 0.75F, 1.25F, -0.25F, 100, -kInfinity});
  const Tensor result =
      map(MapOp::kFakeQuantize, x, Tensor::scalar(0.5F), Tensor::scalar(3.0F), {0, 15});
  EXPECT_EQ(elements<float>(result), (Floats{0, 1, 1, 0, 6, -1.5F}));
}

TEST_P(Map, IntegersWrapAndNeverTrap) {
  EXPECT_EQ(apply<int64_t>(MapOp::kDiv, {-7, 7, INT64_MIN}, {2, 0, -1}), (Shape{-3, 0, INT64_MIN}));
  EXPECT_EQ(apply<int64_t>(MapOp::kMod, {-7, 7, 7, INT64_MIN}, {3, -3, 0, -1}),
            (Shape{2, -2, 0, 0}));
  EXPECT_EQ(apply<int64_t>(MapOp::kFmod, {-7, 7}, {3, -3}), (Shape{-1, 1}));
  EXPECT_EQ(apply<int64_t>(MapOp::kPow, {3, 2, -1}, {39, -1, -3}),
            (Shape{4052555153018976267, 0, -1}));
  EXPECT_EQ(apply<uint8_t>(MapOp::kSub, {1}, {2})[0], 255);
  EXPECT_EQ(apply<uint8_t>(MapOp::kShiftLeft, {255, 1}, {4, 200}), (std::vector<uint8_t>{240, 0}));
  EXPECT_EQ(apply<uint64_t>(MapOp::kMax, {UINT64_MAX}, {1})[0], UINT64_MAX);
  EXPECT_EQ(apply<uint64_t>(MapOp::kDiv, {UINT64_MAX}, {2})[0], UINT64_MAX / 2);
  EXPECT_EQ(apply<uint64_t>(MapOp::kShiftRight, {UINT64_MAX}, {63})[0], 1);
}

TEST_P(Map, RefusesTypesAndShapesThatDoNotFit) {
  EXPECT_THROW(list<float>({1}) + list<double>({1}), InputError);
  EXPECT_THROW(list<float>({1, 2}) + list<float>({1, 2, 3}), InputError);
  EXPECT_THROW(list<float>({1}) + Tensor(), InputError);
  EXPECT_THROW(map(MapOp::kNot, list<float>({1})), InputError);
  EXPECT_THROW(map(MapOp::kBitNot, list<float>({1})), InputError);
}

TEST_P(Map, CastsBetweenEveryPairOfTypes) {
  constexpr int kTypes = static_cast<int>(DType::kBool) + 1;
  for (int pair = 0; pair < kTypes * kTypes; ++pair) {
    const auto from = static_cast<DType>(pair / kTypes);
    const auto to = static_cast<DType>(pair % kTypes);
    const Tensor result = cast(cast(list<double>({0, 1, 7}), from), to);
    const float last = from == DType::kBool || to == DType::kBool ? 1 : 7;
    ASSERT_EQ(result.dtype(), to);
    ASSERT_EQ(result.to_vector<float>(), (Floats{0, 1, last})) << name_of(from) << name_of(to);
  }
}

TEST_P(Map, CastsToIntegersTruncate) {
  const Tensor x = list<float>({-1.9F, 2.9F, NAN, kInfinity, -1e30F});
  EXPECT_EQ(x.to_vector<int64_t>(), (Shape{-1, 2, 0, INT64_MAX, INT64_MIN}));
  EXPECT_EQ(cast(x, DType::kInt32).to_vector<int64_t>(), (Shape{-1, 2, 0, INT32_MAX, INT32_MIN}));
  EXPECT_EQ(cast(list<int64_t>({-9, 8, 7}), DType::kInt4).to_vector<int64_t>(), (Shape{7, -8, 7}));
  EXPECT_EQ(cast(list<float>({0.5F, NAN, -0.0F}), DType::kBool).to_vector<int64_t>(),
            (Shape{1, 1, 0}));
}

// For each pair of neighbouring values: the lower, and the midpoint and what lies beside it.
template <typename Wide>
void expect_nearest_even(DType type, uint16_t infinity_bits, Device& device) {
  std::vector<uint16_t> codes(infinity_bits);
  std::iota(codes.begin(), codes.end(), 0);
  const auto values = Tensor::copy_of(codes.data(), {infinity_bits}, type).to_vector<Wide>();
  std::vector<Wide> inputs;
  std::vector<uint16_t> expected;
  for (uint16_t low = 0; low + 1 < infinity_bits; ++low) {
    const Wide middle = values[low] + (values[low + 1] - values[low]) / 2;
    inputs.insert(inputs.end(), {-values[low], std::nextafter(middle, Wide{0}), middle,
                                 std::nextafter(middle, 2 * middle)});
    for (const int code : {low | 0x8000, +low, low + low % 2, low + 1}) expected.push_back(code);
  }
  const Tensor narrow = to_device(cast(to_device(Tensor::of(inputs), device), type), host());
  EXPECT_EQ(std::memcmp(narrow.address(), expected.data(), expected.size() * 2), 0)
      << name_of(type);
}

TEST_P(Map, HalfPrecisionRoundsTiesToEven) {
  expect_nearest_even<float>(DType::kFloat16, 0x7C00, device());
  expect_nearest_even<double>(DType::kFloat16, 0x7C00, device());
  expect_nearest_even<float>(DType::kBFloat16, 0x7F80, device());
  expect_nearest_even<double>(DType::kBFloat16, 0x7F80, device());
  const Tensor edges = cast(list<float>({1, 0x1p-24F, 65519, 65520, -1e30F}), DType::kFloat16);
  EXPECT_EQ(elements<uint16_t>(edges), (std::vector<uint16_t>{0x3C00, 1, 0x7BFF, 0x7C00, 0xFC00}));
  EXPECT_EQ(edges.to_vector<float>(), (Floats{1, 0x1p-24F, 65504, kInfinity, -kInfinity}));
  for (const DType type : {DType::kFloat16, DType::kBFloat16}) {
    EXPECT_TRUE(
        std::isnan(cast(list<float>({std::bit_cast<float>(0x7F800001)}), type).item<float>()));
  }
}

TEST_P(Map, GeneratorsDependOnlyOnSeedAndIndex) {
  EXPECT_EQ(iota(5000, device()).to_vector<int64_t>()[4999], 4999);
  const Floats values = random_uniform({100, 100}, 7, device()).to_vector<float>();
  EXPECT_EQ(random_uniform({10000}, 7).to_vector<float>(), values);
  EXPECT_NE(random_uniform({10000}, 8).to_vector<float>(), values);
  EXPECT_GE(std::ranges::min(values), 0);
  EXPECT_LT(std::ranges::max(values), 1);
  EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / 10000, 0.5, 0.01);
}

TEST(CpuThreads, ChangeNoResultAndBelongToOneThread) {
  const auto compute = [] {
    const Tensor x = channels_last(random_uniform({3, 50, 40, 31}, 1));
    const Tensor y = map(MapOp::kTanh, x * random_uniform({50, 1, 1}, 2));
    return reduce(ReduceOp::kSum, take(y, iota(39), 2), {2}).to_vector<float>();
  };
  Floats parallel;
  std::thread([&] {
    EXPECT_EQ(cpu::threads(), 1);
    set_cpu_threads(3);
    parallel = compute();
  }).join();
  EXPECT_EQ(cpu::threads(), 1);
  EXPECT_EQ(parallel, compute());
}

}  // namespace
}  // namespace wring::test
