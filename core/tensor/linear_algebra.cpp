#include "core/tensor/linear_algebra.h"

#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Cholesky>

#include "core/base/error.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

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
void substitute_back(Tensor& lower, Tensor& right) {
  const Matrix<T> factor = as_matrix<T>(lower);
  Matrix<T> values = as_matrix<T>(right);
  factor.transpose().template triangularView<Eigen::Upper>().solveInPlace(values);
}

// Eigen is built for any processor, so all but small triangles of float32 go to the device's matrix
// products, which are several times as fast.
bool is_worth_halving(const Tensor& square) {
  constexpr int64_t kLargestTriangle = 128;
  return square.dtype() == DType::kFloat32 && square.dim(0) > kLargestTriangle;
}

// A lower triangle in three parts, which are views.
struct Triangle {
  explicit Triangle(const Tensor& whole)
      : half(whole.dim(0) / 2),
        rest(whole.dim(0) - half),
        top(slice(slice(whole, 0, 0, half), 1, 0, half)),
        corner(slice(slice(whole, 0, half, rest), 1, 0, half)),
        bottom(slice(slice(whole, 0, half, rest), 1, half, rest)) {}

  int64_t half;
  int64_t rest;
  Tensor top;
  Tensor corner;
  Tensor bottom;
};

template <typename T>
void substitute_forward(Tensor& lower, Tensor& right) {
  Matrix<T> values = as_matrix<T>(right);
  as_matrix<T>(lower).template triangularView<Eigen::Lower>().solveInPlace(values);
}

// `right` is row-major.
void solve_lower_in_place(const Tensor& lower, Tensor right) {
  if (!is_worth_halving(lower)) {
    Tensor dense = row_major(lower);
    return lower.dtype() == DType::kFloat32 ? substitute_forward<float>(dense, right)
                                            : substitute_forward<double>(dense, right);
  }
  const Triangle parts(lower);
  const Tensor early = slice(right, 0, 0, parts.half);
  const Tensor late = slice(right, 0, parts.half, parts.rest);
  solve_lower_in_place(parts.top, early);
  assign(late, late - matmul(parts.corner, early));
  solve_lower_in_place(parts.bottom, late);
}

bool factor_view(const Tensor& square) {
  if (!is_worth_halving(square)) {
    Tensor dense = host_copy(square, square.dtype());
    const bool found = dense.dtype() == DType::kFloat32 ? factor_in_place<float>(dense)
                                                        : factor_in_place<double>(dense);
    assign(square, dense);
    return found;
  }
  const Triangle parts(square);
  if (!factor_view(parts.top)) return false;
  {
    const Tensor turned = solve_lower(parts.top, swap_axes(parts.corner, 0, 1));
    assign(parts.corner, swap_axes(turned, 0, 1));
    assign(parts.bottom, parts.bottom - matmul(parts.corner, turned));
  }
  assign(slice(slice(square, 0, 0, parts.half), 1, parts.half, parts.rest), Tensor::scalar(0.0F));
  return factor_view(parts.bottom);
}

void require_solvable(const Tensor& lower, const Tensor& right) {
  require_square(lower);
  if (right.rank() != 2 || right.dim(0) != lower.dim(0)) {
    throw Error("cannot solve {} for {}", to_string(lower.shape()), to_string(right.shape()));
  }
}

}  // namespace

Tensor cholesky(const Tensor& symmetric) {
  require_square(symmetric);
  Tensor lower = host_copy(symmetric, symmetric.dtype());
  return factor_view(lower) ? lower : Tensor();
}

Tensor solve_lower(const Tensor& lower, const Tensor& right) {
  require_solvable(lower, right);
  Tensor solution = host_copy(right, lower.dtype());
  solve_lower_in_place(to_device(lower, host()), solution);
  return solution;
}

Tensor cholesky_solve(const Tensor& lower, const Tensor& right) {
  Tensor solution = solve_lower(lower, right);
  Tensor factor = row_major(to_device(lower, host()));
  lower.dtype() == DType::kFloat32 ? substitute_back<float>(factor, solution)
                                   : substitute_back<double>(factor, solution);
  return solution;
}

}  // namespace wring
