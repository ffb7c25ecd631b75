#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "core/tensor/tensor.h"

// What the code that calls NVIDIA's libraries shares.
namespace wring::cuda {

// Throws Error, saying what was being done, unless `status` is success.
void check(cudaError_t status, const char* activity);

// The stream on which a GPU computes, in order. Makes that GPU the calling thread's.
cudaStream_t stream_of(Device& gpu);

// A library that is loaded at run time, so that wring starts without it. It is never unloaded.
class SharedLibrary {
 public:
  // Loads lib`name`.so.`major_version`. Both functions throw InputError.
  SharedLibrary(const std::string& name, int major_version);
  void* find(const char* symbol) const;

 private:
  std::string file_;
  void* handle_;
};

// Declares a member with the name and type of `function`, from the SharedLibrary `library`.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name being declared
#define WRING_IMPORT(function) \
  decltype(&::function) function = reinterpret_cast<decltype(&::function)>(library.find(#function))
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace wring::cuda
