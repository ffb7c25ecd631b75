#include "core/tensor/linear_algebra.h"

#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Cholesky>

#include "core/base/error.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

template <typename T>
using Matrix = Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>;

// Eigen would ask the processor, and divide its sums by the answer, so each model of processor
// would round in its own way. The first size decides most, and no x86 with AVX2 has less.
[[maybe_unused]] const bool kCacheSizesAreFixed = []() noexcept {
  constexpr std::ptrdiff_t kKiB = 1024;
  Eigen::setCpuCacheSizes(32 * kKiB, 512 * kKiB, 32 * kKiB * kKiB);
  return true;
}();

Tensor host_copy(const Tensor& x, DType dtype) {
  Tensor copy = Tensor::empty(x.shape(), dtype);
  assign(copy, to_device(x, host()));
  return copy;
}

template <typename T>
Matrix<T> as_matrix(Tensor& x) {
  return {x.mutable_values<T>().data(), x.dim(0), x.dim(1)};
}

void require_square(const Tensor& x) {
  const bool is_real = x.dtype() == DType::kFloat32 || x.dtype() == DType::kFloat64;
  if (!is_real || x.rank() != 2 || x.dim(0) != x.dim(1)) {
    throw Error("a factorization needs a square matrix of floats, not {}", to_string(x.shape()));
  }
}

template <typename T>
bool factor_in_place(Tensor& x) {
  Matrix<T> matrix = as_matrix<T>(x);
  const Eigen::LLT<Eigen::Ref<typename Matrix<T>::PlainObject>> factors(matrix);
  matrix.template triangularView<Eigen::StrictlyUpper>().setZero();
  return factors.info() == Eigen::Success && matrix.diagonal().allFinite();
}

template <typename T>
void solve_in_place(Tensor& lower, Tensor& right) {
  const Matrix<T> factor = as_matrix<T>(lower);
  Matrix<T> values = as_matrix<T>(right);
  factor.template triangularView<Eigen::Lower>().solveInPlace(values);
  factor.transpose().template triangularView<Eigen::Upper>().solveInPlace(values);
}

}  // namespace

Tensor cholesky(const Tensor& symmetric) {
  require_square(symmetric);
  Tensor lower = host_copy(symmetric, symmetric.dtype());
  const bool found = lower.dtype() == DType::kFloat32 ? factor_in_place<float>(lower)
                                                      : factor_in_place<double>(lower);
  return found ? lower : Tensor();
}

Tensor cholesky_solve(const Tensor& lower, const Tensor& right) {
  require_square(lower);
  if (right.rank() != 2 || right.dim(0) != lower.dim(0)) {
    throw Error("cannot solve {} for {}", to_string(lower.shape()), to_string(right.shape()));
  }
  Tensor factor = row_major(to_device(lower, host()));
  Tensor solution = host_copy(right, lower.dtype());
  lower.dtype() == DType::kFloat32 ? solve_in_place<float>(factor, solution)
                                   : solve_in_place<double>(factor, solution);
  return solution;
}

}  // namespace wring
