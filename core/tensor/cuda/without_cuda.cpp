#include "core/base/error.h"
#include "core/tensor/cuda/gpu.h"

namespace wring {

Gpu open_gpu(int /*local_rank*/, bool /*tf32*/) {
  throw InputError("this wring was built without CUDA");
}

std::string describe_cuda() { return ""; }

}  // namespace wring
