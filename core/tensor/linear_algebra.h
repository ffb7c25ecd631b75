#pragma once

#include "core/tensor/tensor.h"

// Factorizations of float32 or float64 matrices. They run on the calling thread, so a result
// depends only on the build and the model of CPU. Results are row-major host tensors.
namespace wring {

// The lower triangular L with L L^T = `symmetric`; undefined if that is not positive definite.
Tensor cholesky(const Tensor& symmetric);

// The X with L L^T X = `right`, where `lower` is L.
Tensor cholesky_solve(const Tensor& lower, const Tensor& right);

}  // namespace wring
