#pragma once

#include <cuda_runtime_api.h>

#include "core/tensor/cuda/bodies.h"
#include "core/tensor/cuda/tally.h"

// All that nvcc compiles. Each function returns the status of its launch.
namespace wring::cuda {

cudaError_t launch_body(const Body& body, int64_t count, cudaStream_t stream);

cudaError_t launch_histogram(const float* values, int64_t count, HistogramCounts* counts,
                             int multiprocessors, cudaStream_t stream);

// Fails if the build holds no code that the current GPU can run.
cudaError_t load_kernels();

}  // namespace wring::cuda
