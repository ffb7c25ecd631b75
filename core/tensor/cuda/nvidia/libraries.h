#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

#include "core/tensor/cuda/kernel_device.h"

// cuBLAS and cuDNN, bound to a stream of the current GPU. Opening one throws InputError if it is
// not installed. Threads may share them.
namespace wring::cuda {

template <typename Call>
struct Library {
  std::function<void(const Call&)> run;
  std::string version;
};

Library<Product> open_cublas(cudaStream_t stream, bool tf32);
Library<Convolution> open_cudnn(cudaStream_t stream, bool tf32);

}  // namespace wring::cuda
