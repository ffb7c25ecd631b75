#include <cublas_v2.h>

#include <mutex>

#include "core/base/error.h"
#include "core/tensor/cuda/nvidia/libraries.h"
#include "core/tensor/cuda/nvidia/runtime.h"
#include "core/tensor/precision.h"

namespace wring::cuda {
namespace {

struct Cublas {
  SharedLibrary library{"cublas", CUBLAS_VER_MAJOR};
  WRING_IMPORT(cublasCreate_v2);
  WRING_IMPORT(cublasGemmStridedBatchedEx_64);
  WRING_IMPORT(cublasGetStatusString);
  WRING_IMPORT(cublasGetVersion_v2);
  WRING_IMPORT(cublasSetStream_v2);

  cublasHandle_t handle = nullptr;
  bool tf32 = false;
  std::mutex mutex;

  void check(cublasStatus_t status) const {
    if (status != CUBLAS_STATUS_SUCCESS) {
      throw Error("cuBLAS failed: {}", cublasGetStatusString(status));
    }
  }

  // cuBLAS is column-major, so it sees every matrix transposed, and is asked for b' a'.
  void multiply(const Product& product) {
    const auto& [a, b, output, batches, rows, columns, depth, operands] = product;
    const cudaDataType type = operands == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_32F;
    const bool may_round = tf32 && operands == DType::kFloat32 && !WithoutTf32::is_active();
    const float one = 1;
    const float zero = 0;
    const std::scoped_lock lock(mutex);
    check(cublasGemmStridedBatchedEx_64(
        handle, b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N, a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
        columns, rows, depth, &one, b.data, type, b.row_length, b.spacing, a.data, type,
        a.row_length, a.spacing, &zero, output.data, CUDA_R_32F, output.row_length, output.spacing,
        batches, may_round ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
        CUBLAS_GEMM_DEFAULT));
  }
};

}  // namespace

Library<Product> open_cublas(cudaStream_t stream, bool tf32) {
  const auto cublas = std::make_shared<Cublas>();
  int version = 0;
  cublas->check(cublas->cublasCreate_v2(&cublas->handle));
  cublas->check(cublas->cublasSetStream_v2(cublas->handle, stream));
  cublas->tf32 = tf32;
  cublas->check(cublas->cublasGetVersion_v2(cublas->handle, &version));
  return {[cublas](const Product& product) { cublas->multiply(product); },
          fmt::format("cuBLAS {}.{}.{}", version / 10000, version / 100 % 100, version % 100)};
}

}  // namespace wring::cuda
