#include "core/tensor/cuda/gpu.h"

#include <cudnn_version.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <map>
#include <mutex>

#include "core/base/error.h"
#include "core/tensor/cuda/nvidia/kernels.h"
#include "core/tensor/cuda/nvidia/libraries.h"
#include "core/tensor/cuda/nvidia/runtime.h"
#include "core/tensor/cuda/nvidia/staging.h"

namespace wring {
namespace cuda {
namespace {

constexpr const char* kOpening = "opening the GPU";

// Scalars, shapes and masks have buffers of their own, so that many can be on their way at once.
constexpr size_t kSmallBytes = size_t{32} << 10U;
constexpr size_t kSmallBuffers = 512;
constexpr size_t kLargeBytes = size_t{4} << 20U;
constexpr size_t kLargeBuffers = 32;

cudaStream_t make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), kOpening);
  return stream;
}

// As it comes, the pool returns its memory to the driver whenever the host waits for the GPU.
cudaMemPool_t open_pool(int index) {
  cudaMemPool_t pool = nullptr;
  uint64_t threshold = UINT64_MAX;
  check(cudaDeviceGetDefaultMemPool(&pool, index), kOpening);
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold), kOpening);
  return pool;
}

// All threads share one stream, so memory may be released as soon as its last use is queued.
class CudaDevice final : public KernelDevice {
 public:
  // GPU `index` must be the calling thread's.
  CudaDevice(int index, const cudaDeviceProp& properties, bool tf32)
      : index_(index),
        multiprocessors_(properties.multiProcessorCount),
        has_bfloat16_(properties.major >= 8),
        pool_(open_pool(index)),
        stream_(make_stream()),
        cublas_(open_cublas(stream_, tf32)),
        cudnn_(open_cudnn(stream_, tf32)),
        small_(stream_, kSmallBytes, kSmallBuffers, false),
        large_(stream_, kLargeBytes, kLargeBuffers, true) {}

  std::string name() const override { return "cuda"; }
  bool has_bfloat16() const override { return has_bfloat16_; }
  std::string library_versions() const { return cublas_.version + ", " + cudnn_.version; }

  cudaStream_t stream() const {
    check(cudaSetDevice(index_), "choosing the GPU");
    return stream_;
  }

  void* allocate(size_t bytes) override {
    void* block = nullptr;
    if (bytes > 0) check(cudaMallocAsync(&block, bytes, stream()), "allocating memory");
    return block;
  }

  // Destructors call this, so a failure is left for the next call to report.
  void release(void* block, size_t /*bytes*/) override {
    if (block != nullptr && cudaSetDevice(index_) == cudaSuccess) cudaFreeAsync(block, stream_);
  }

  // Other processes may share the GPU, so this goes by what is free.
  bool has_room_for(int64_t bytes) override {
    constexpr const char* kMeasuring = "measuring its memory";
    size_t free = 0;
    size_t total = 0;
    uint64_t pooled = 0;
    uint64_t used = 0;
    stream();
    check(cudaMemGetInfo(&free, &total), kMeasuring);
    check(cudaMemPoolGetAttribute(pool_, cudaMemPoolAttrReservedMemCurrent, &pooled), kMeasuring);
    check(cudaMemPoolGetAttribute(pool_, cudaMemPoolAttrUsedMemCurrent, &used), kMeasuring);
    return free + pooled >= used + bytes + total / 2;
  }

  void transfer(void* destination, const void* source, size_t bytes) override {
    cudaStream_t queue = stream();
    Staging& staging = bytes <= kSmallBytes ? small_ : large_;
    if (!is_on_gpu(source)) return staging.upload(destination, source, bytes);
    if (!is_on_gpu(destination)) return staging.download(destination, source, bytes);
    check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, queue), "copying memory");
  }

 private:
  static bool is_on_gpu(const void* address) {
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, address), "copying memory");
    return attributes.type == cudaMemoryTypeDevice;
  }

  void launch(const Body& body, int64_t count) override {
    check(launch_body(body, count, stream()), "launching a kernel");
  }
  void count_values(const float* values, int64_t count, HistogramCounts* counts) override {
    check(launch_histogram(values, count, counts, multiprocessors_, stream()), "counting values");
  }
  void multiply(const Product& product) override {
    stream();
    cublas_.run(product);
  }
  void convolve(const Convolution& convolution) override {
    stream();
    cudnn_.run(convolution);
  }

  int index_;
  int multiprocessors_;
  bool has_bfloat16_;
  cudaMemPool_t pool_;
  cudaStream_t stream_;
  Library<Product> cublas_;
  Library<Convolution> cudnn_;
  Staging small_;
  Staging large_;
};

std::string cuda_version(int number) {
  return fmt::format("CUDA {}.{}", number / 1000, number % 1000 / 10);
}

int count_visible_gpus() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) throw InputError("no NVIDIA driver is installed");
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  if (status == cudaErrorInsufficientDriver) {
    throw InputError("the NVIDIA driver supports {}, but this wring was built for {}",
                     cuda_version(driver), cuda_version(CUDART_VERSION));
  }
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  throw InputError(
      "no GPU is visible ({}{})", cudaGetErrorString(status),
      visible == nullptr ? "" : fmt::format("; CUDA_VISIBLE_DEVICES is '{}'", visible));
}

Gpu make_gpu(int index, bool tf32) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), kOpening);
  if (properties.memoryPoolsSupported == 0) {
    throw InputError("the {} has no memory pools, which wring allocates from", properties.name);
  }
  if (const cudaError_t status = cudaSetDevice(index); status != cudaSuccess) {
    throw InputError("GPU {} cannot be used ({})", index, cudaGetErrorString(status));
  }
  if (const cudaError_t status = load_kernels(); status != cudaSuccess) {
    throw InputError(
        "this wring's kernels do not load on the {} ({}); build it with "
        "-DCMAKE_CUDA_ARCHITECTURES={}{}",
        properties.name, cudaGetErrorString(status), properties.major, properties.minor);
  }
  // Never destroyed, as the host is not.
  auto* device = new CudaDevice(index, properties, tf32);
  return {device,
          fmt::format("{}, {} multiprocessors, {}", properties.name, properties.multiProcessorCount,
                      device->library_versions()),
          fmt::format("{:02x}", fmt::join(std::as_bytes(std::span(properties.uuid.bytes)), "")),
          fmt::format("{:x}:{:x}:{:x}", properties.pciDomainID, properties.pciBusID,
                      properties.pciDeviceID)};
}

}  // namespace

cudaStream_t stream_of(Device& gpu) { return dynamic_cast<CudaDevice&>(gpu).stream(); }

}  // namespace cuda

Gpu open_gpu(int local_rank, bool tf32) {
  static std::mutex mutex;
  static std::map<std::pair<int, bool>, Gpu> opened;
  const std::scoped_lock lock(mutex);
  const std::pair key(local_rank % cuda::count_visible_gpus(), tf32);
  if (!opened.contains(key)) opened.emplace(key, cuda::make_gpu(key.first, tf32));
  return opened.at(key);
}

std::string describe_cuda() {
  return fmt::format("{}, architectures {}; loads cuBLAS, cuDNN {} and NCCL when it needs them",
                     cuda::cuda_version(CUDART_VERSION), WRING_CUDA_ARCHITECTURES, CUDNN_MAJOR);
}

}  // namespace wring
