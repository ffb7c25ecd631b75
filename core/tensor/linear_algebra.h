#pragma once

#include "core/tensor/tensor.h"

// Factorizations of float32 or float64 matrices. With single-threaded kernels, a result
// depends only on the build and the model of CPU. Results are row-major host tensors.
namespace wring {

// The lower triangular L with L L^T = `symmetric`; undefined if that is not positive definite.
Tensor cholesky(const Tensor& symmetric);

// The X with L X = `right`, where `lower` is L.
Tensor solve_lower(const Tensor& lower, const Tensor& right);

// The X with L L^T X = `right`, where `lower` is L.
Tensor cholesky_solve(const Tensor& lower, const Tensor& right);

}  // namespace wring
