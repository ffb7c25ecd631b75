#include "core/tensor/cuda/nvidia/staging.h"

#include <algorithm>
#include <cstring>

#include "core/tensor/cuda/nvidia/runtime.h"

namespace wring::cuda {
namespace {

constexpr const char* kPreparing = "preparing for transfers";
constexpr const char* kCopying = "copying memory";

}  // namespace

Staging::Staging(cudaStream_t stream, size_t buffer_bytes, size_t buffer_count, bool overlaps)
    : stream_(stream), buffer_bytes_(buffer_bytes), buffers_(buffer_count) {
  void* pinned = nullptr;
  void* landing = nullptr;
  check(cudaMallocHost(&pinned, buffer_bytes * buffer_count), kPreparing);
  if (overlaps) {
    check(cudaMalloc(&landing, buffer_bytes * buffer_count), kPreparing);
    check(cudaStreamCreateWithFlags(&upload_stream_, cudaStreamNonBlocking), kPreparing);
  }
  // Long waits sleep, which leaves the core to the threads that read data.
  const unsigned flags = cudaEventDisableTiming | (overlaps ? cudaEventBlockingSync : 0);
  for (size_t i = 0; i < buffer_count; ++i) {
    buffers_[i].pinned = static_cast<std::byte*>(pinned) + i * buffer_bytes;
    if (overlaps) buffers_[i].landing = static_cast<std::byte*>(landing) + i * buffer_bytes;
    check(cudaEventCreateWithFlags(&buffers_[i].done, flags), kPreparing);
  }
}

template <typename Copy>
void Staging::for_each_part(size_t bytes, const Copy& copy) {
  for (size_t offset = 0; offset < bytes; offset += buffer_bytes_) {
    Buffer& buffer = buffers_[next_++ % buffers_.size()];
    const std::scoped_lock lock(buffer.mutex);
    check(cudaEventSynchronize(buffer.done), "computing");
    copy(buffer, offset, std::min(buffer_bytes_, bytes - offset));
  }
}

void Staging::upload(void* destination, const void* source, size_t bytes) {
  for_each_part(bytes, [&](Buffer& buffer, size_t offset, size_t size) {
    std::memcpy(buffer.pinned, static_cast<const std::byte*>(source) + offset, size);
    if (buffer.landing != nullptr) {
      check(cudaMemcpyAsync(buffer.landing, buffer.pinned, size, cudaMemcpyDefault, upload_stream_),
            kCopying);
      check(cudaEventRecord(buffer.done, upload_stream_), kCopying);
      check(cudaStreamWaitEvent(stream_, buffer.done), kCopying);
    }
    check(cudaMemcpyAsync(static_cast<std::byte*>(destination) + offset,
                          buffer.landing != nullptr ? buffer.landing : buffer.pinned, size,
                          cudaMemcpyDefault, stream_),
          kCopying);
    check(cudaEventRecord(buffer.done, stream_), kCopying);
  });
}

void Staging::download(void* destination, const void* source, size_t bytes) {
  for_each_part(bytes, [&](Buffer& buffer, size_t offset, size_t size) {
    check(cudaMemcpyAsync(buffer.pinned, static_cast<const std::byte*>(source) + offset, size,
                          cudaMemcpyDefault, stream_),
          kCopying);
    check(cudaEventRecord(buffer.done, stream_), kCopying);
    check(cudaEventSynchronize(buffer.done), "computing");
    std::memcpy(static_cast<std::byte*>(destination) + offset, buffer.pinned, size);
  });
}

}  // namespace wring::cuda
