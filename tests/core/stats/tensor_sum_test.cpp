#include "core/stats/tensor_sum.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace wring {
namespace {

std::vector<double> total_of(const Tensors& terms) {
  TensorSum sum(terms.front().shape());
  for (const Tensor& term : terms) sum.add(term);
  return sum.value(DType::kFloat64).to_vector<double>();
}

TEST(TensorSum, IsNearTheTrueSumAndTheSameInAnyOrder) {
  for (int seed = 0; seed < 50; ++seed) {
    std::mt19937 engine(seed);
    std::normal_distribution<float> normal;
    Tensors terms;
    std::vector<long double> expected(5);
    double peak = 0;
    for (int term = 0; term < 20; ++term) {
      std::vector<float> values(5);
      const int exponent = static_cast<int>(engine() % (4 * seed + 1)) - 2 * seed;
      for (size_t index = 0; index < values.size(); ++index) {
        expected[index] += values[index] = std::ldexp(normal(engine), exponent);
        peak = std::max<double>(peak, std::abs(values[index]));
      }
      terms.push_back(Tensor::of(values));
    }
    const std::vector<double> first = total_of(terms);
    for (size_t index = 0; index < first.size(); ++index) {
      EXPECT_NEAR(first[index], static_cast<double>(expected[index]), 20 * peak * 0x1p-32);
    }
    std::ranges::shuffle(terms, engine);
    EXPECT_EQ(total_of(terms), first) << "seed " << seed;
  }
}

TEST(TensorSum, SmallOnesAreMergedInOneMessage) {
  const std::vector<int64_t> sizes{3, 0, 200'000, 1, 5};
  std::vector<TensorSum> sums;
  for (const int64_t size : sizes) {
    sums.emplace_back(Shape{size}).add(Tensor::of(std::vector<float>(size, 0.5F * sums.size())));
  }
  const std::vector<TensorSum> before = sums;
  int messages = 0;
  const auto with_a_twin = [&](std::span<int64_t> words) {
    ++messages;
    for (int64_t& word : words) word *= 2;
  };
  merge_across_ranks(sums, {.sum = with_a_twin, .max = [](std::span<int64_t>) {}});
  EXPECT_EQ(messages, 2);
  for (size_t at = 0; at < sums.size(); ++at) {
    std::vector<float> expected = before[at].value(DType::kFloat32).to_vector<float>();
    for (float& value : expected) value *= 2;
    EXPECT_EQ(sums[at].value(DType::kFloat32).to_vector<float>(), expected);
  }
}

TEST(TensorSum, IsSpoiledByAValueThatIsNotFinite) {
  const Tensor good = Tensor::of(std::vector{1.0F, 2.0F});
  const Tensor bad = Tensor::of(std::vector{1.0F, INFINITY});
  EXPECT_THAT(total_of({good, bad, good}), testing::Each(testing::IsNan()));
}

}  // namespace
}  // namespace wring
