#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <mutex>
#include <vector>

namespace wring::cuda {

// A ring of pinned buffers through which host memory reaches a stream's GPU, and comes back. It
// lasts as long as the process. Threads may share it.
class Staging {
 public:
  // With `overlaps`, an upload crosses the bus at once, on a stream of its own, into a buffer on
  // the GPU. It cannot go straight to its destination, which earlier work on `stream` may still
  // use.
  Staging(cudaStream_t stream, size_t buffer_bytes, size_t buffer_count, bool overlaps);

  // Returns once `source` may change. Waits for the GPU only when every buffer is in use.
  void upload(void* destination, const void* source, size_t bytes);
  // Returns once `destination` is written.
  void download(void* destination, const void* source, size_t bytes);

 private:
  struct Buffer {
    std::mutex mutex;
    std::byte* pinned = nullptr;
    std::byte* landing = nullptr;
    cudaEvent_t done = nullptr;
  };

  // Calls copy(buffer, offset, bytes) for each part of a transfer, with a buffer that is free.
  template <typename Copy>
  void for_each_part(size_t bytes, const Copy& copy);

  cudaStream_t stream_;
  cudaStream_t upload_stream_ = nullptr;
  size_t buffer_bytes_;
  std::vector<Buffer> buffers_;
  std::atomic<size_t> next_ = 0;
};

}  // namespace wring::cuda
