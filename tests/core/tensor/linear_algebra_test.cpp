#include "core/tensor/linear_algebra.h"

#include <gmock/gmock.h>

#include <cmath>
#include <string_view>

#include "core/tensor/math.h"

namespace wring {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

TEST(LinearAlgebra, FactorsAndSolves) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    const Tensor lower = cholesky(cast(Tensor::of<double>({2, 2}, {4, 6, 6, 10}), dtype));
    EXPECT_THAT(lower.to_vector<double>(), Pointwise(DoubleNear(1e-6), {2, 0, 3, 1}));
    const Tensor right = Tensor::of<double>({2, 3}, {4, 6, 2, 6, 10, 2});
    EXPECT_THAT(cholesky_solve(lower, right).to_vector<double>(),
                Pointwise(DoubleNear(1e-5), {1, 0, 2, 0, 1, -1}));
  }
}

// Large enough for Eigen to divide it. test_devices.py compares the digest between processors.
TEST(LinearAlgebra, SolvesALargeSystem) {
  constexpr int64_t kSize = 900;
  std::vector<float> entries;
  std::vector<float> row_sums(kSize);
  for (int64_t row = 0; row < kSize; ++row) {
    for (int64_t column = 0; column < kSize; ++column) {
      entries.push_back(row == column ? 4 : 1 / static_cast<float>(1 + std::abs(row - column)));
      row_sums[row] += entries.back();
    }
  }
  const Tensor solution = cholesky_solve(cholesky(Tensor::of<float>({kSize, kSize}, entries)),
                                         Tensor::of<float>({kSize, 1}, row_sums));
  EXPECT_THAT(solution.to_vector<double>(), testing::Each(DoubleNear(1, 1e-4)));
  const std::string_view bytes(static_cast<const char*>(solution.address()), solution.byte_count());
  RecordProperty("digest", std::to_string(std::hash<std::string_view>()(bytes)));
}

TEST(LinearAlgebra, FindsNoFactorOfAnIndefiniteMatrix) {
  EXPECT_FALSE(cholesky(Tensor::of<float>({2, 2}, {1, 2, 2, 1})).defined());
  EXPECT_FALSE(cholesky(Tensor::of<float>({1, 1}, {NAN})).defined());
}

}  // namespace
}  // namespace wring
