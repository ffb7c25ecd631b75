#include "core/tensor/linear_algebra.h"

#include <gmock/gmock.h>

#include <cmath>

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

TEST(LinearAlgebra, FindsNoFactorOfAnIndefiniteMatrix) {
  EXPECT_FALSE(cholesky(Tensor::of<float>({2, 2}, {1, 2, 2, 1})).defined());
  EXPECT_FALSE(cholesky(Tensor::of<float>({1, 1}, {NAN})).defined());
}

}  // namespace
}  // namespace wring
