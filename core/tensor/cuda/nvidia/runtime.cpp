#include "core/tensor/cuda/nvidia/runtime.h"

#include <dlfcn.h>

#include "core/base/error.h"

namespace wring::cuda {

void check(cudaError_t status, const char* activity) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  if (status == cudaErrorMemoryAllocation) {
    throw Error("the GPU is out of memory; use a smaller batch_size, and one rank a GPU");
  }
  throw Error("CUDA failed while {}: {}", activity, cudaGetErrorString(status));
}

SharedLibrary::SharedLibrary(const std::string& name, int major_version)
    : file_(fmt::format("lib{}.so.{}", name, major_version)),
      handle_(dlopen(file_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) {
    throw InputError("{} is not installed, or its folder is not in LD_LIBRARY_PATH ({})", file_,
                     dlerror());
  }
}

void* SharedLibrary::find(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) throw InputError("{} is too old: it has no {}", file_, symbol);
  return address;
}

}  // namespace wring::cuda
