#pragma once

#include <string>

#include "core/tensor/tensor.h"

// The CUDA device. These functions exist in every build, and need no driver to be called.
namespace wring {

struct Gpu {
  Device* device;     // lives as long as the process
  std::string model;  // with the libraries' versions: all that results depend on
  std::string id;     // the same in every process that uses this GPU, or this slice of one
  std::string slot;   // its card's place on the host's bus, which MIG slices share
};

// Opens the visible GPU numbered `local_rank` modulo their count, so a rank that Slurm or
// CUDA_VISIBLE_DEVICES has bound to one GPU gets that one. `tf32` lets products and convolutions
// round their inputs to 10 bits of mantissa. Throws Error that says what is missing or failed.
Gpu open_gpu(int local_rank, bool tf32);

// What was built in, for --version; empty in a build without CUDA.
std::string describe_cuda();

}  // namespace wring
