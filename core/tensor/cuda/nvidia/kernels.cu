#include <algorithm>

#include "core/tensor/cuda/nvidia/kernels.h"

namespace wring::cuda {
namespace {

constexpr int kBodyThreads = 256;

template <typename Function>
__global__ void __launch_bounds__(kBodyThreads)
    run_body(const __grid_constant__ Function body, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) body(index);
}

constexpr int kHistogramThreads = 1024;
constexpr int kHistogramBlocksPerMultiprocessor = 2;
// A block must count enough to pay for clearing and emptying its bins.
constexpr int64_t kLeastValuesPerBlock = 32768;

// A block counts magnitudes from 2^-27 to 2^19 in its shared memory, and the rare rest directly.
constexpr int kNegativeBins = kBinCount / 2;
constexpr int kFirstSharedBin = (127 - 27) << 7;
constexpr int kSharedBinsPerSign = (27 + 19) << 7;

template <typename Count>
__device__ void add_tally(Tally<Count>& total, const Tally<uint32_t>& part) {
  if (part.zeros != 0) atomicAdd(&total.zeros, Count{part.zeros});
  if (part.nans != 0) atomicAdd(&total.nans, Count{part.nans});
  if (part.infinities != 0) atomicAdd(&total.infinities, Count{part.infinities});
  atomicMax(&total.ordered_max, part.ordered_max);
  atomicMax(&total.complement_of_ordered_min, part.complement_of_ordered_min);
}

// The result is in the warp's first thread.
__device__ Tally<uint32_t> tally_of_warp(Tally<uint32_t> tally) {
  for (int distance = warpSize / 2; distance > 0; distance /= 2) {
    const auto other = [&](uint32_t own) { return __shfl_down_sync(~0U, own, distance); };
    tally.zeros += other(tally.zeros);
    tally.nans += other(tally.nans);
    tally.infinities += other(tally.infinities);
    tally.ordered_max = max(tally.ordered_max, other(tally.ordered_max));
    tally.complement_of_ordered_min =
        max(tally.complement_of_ordered_min, other(tally.complement_of_ordered_min));
  }
  return tally;
}

// The first `quads` times four values are aligned to 16 bytes.
__global__ void __launch_bounds__(kHistogramThreads)
    count_histogram(const float* values, int64_t count, int64_t quads, HistogramCounts* counts) {
  __shared__ uint32_t bins[2 * kSharedBinsPerSign];
  __shared__ Tally<uint32_t> block_tally;
  for (int slot = threadIdx.x; slot < 2 * kSharedBinsPerSign; slot += kHistogramThreads) {
    bins[slot] = 0;
  }
  if (threadIdx.x == 0) block_tally = {};
  __syncthreads();

  Tally<uint32_t> tally{};
  const auto add = [&](float value) {
    const int bin = tally.note(value);
    if (bin == kNoBin) return;
    const auto slot = static_cast<unsigned>((bin & (kNegativeBins - 1)) - kFirstSharedBin);
    if (slot < kSharedBinsPerSign) {
      atomicAdd(&bins[slot + (bin >= kNegativeBins ? kSharedBinsPerSign : 0)], 1U);
    } else {
      atomicAdd(&counts->bins[bin], 1ULL);
    }
  };
  const int64_t first = int64_t{blockIdx.x} * kHistogramThreads + threadIdx.x;
  const int64_t step = int64_t{gridDim.x} * kHistogramThreads;
  // The next load is on its way while this one is counted.
  const auto* all_quads = reinterpret_cast<const float4*>(values);
  float4 next = first < quads ? all_quads[first] : float4{};
  for (int64_t at = first; at < quads; at += step) {
    const float4 quad = next;
    if (at + step < quads) next = all_quads[at + step];
    add(quad.x);
    add(quad.y);
    add(quad.z);
    add(quad.w);
  }
  for (int64_t at = 4 * quads + first; at < count; at += step) add(values[at]);

  tally = tally_of_warp(tally);
  if (threadIdx.x % warpSize == 0) add_tally(block_tally, tally);
  __syncthreads();
  if (threadIdx.x == 0) add_tally(counts->tally, block_tally);
  for (int slot = threadIdx.x; slot < 2 * kSharedBinsPerSign; slot += kHistogramThreads) {
    const int sign = slot >= kSharedBinsPerSign ? kNegativeBins - kSharedBinsPerSign : 0;
    if (bins[slot] != 0) atomicAdd(&counts->bins[kFirstSharedBin + slot + sign], bins[slot]);
  }
}

}  // namespace

cudaError_t launch_body(const Body& body, int64_t count, cudaStream_t stream) {
  // Rounding has few threads with much to do, which small blocks spread over the multiprocessors.
  const int threads = std::holds_alternative<RoundingBody>(body) ? 32 : kBodyThreads;
  const auto blocks = static_cast<unsigned>((count + threads - 1) / threads);
  std::visit([&](const auto& chosen) { run_body<<<blocks, threads, 0, stream>>>(chosen, count); },
             body);
  return cudaGetLastError();
}

cudaError_t launch_histogram(const float* values, int64_t count, HistogramCounts* counts,
                             int multiprocessors, cudaStream_t stream) {
  const auto blocks = static_cast<unsigned>(std::clamp<int64_t>(
      count / kLeastValuesPerBlock, 1, kHistogramBlocksPerMultiprocessor * multiprocessors));
  const int64_t quads = reinterpret_cast<uintptr_t>(values) % sizeof(float4) == 0 ? count / 4 : 0;
  count_histogram<<<blocks, kHistogramThreads, 0, stream>>>(values, count, quads, counts);
  return cudaGetLastError();
}

cudaError_t load_kernels() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, count_histogram);
}

}  // namespace wring::cuda
