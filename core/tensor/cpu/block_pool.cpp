#include "core/tensor/cpu/block_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <new>

#include "core/base/error.h"
#include "core/tensor/counters.h"

// AddressSanitizer knows nothing of pooled blocks unless it is told.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

namespace wring::cpu {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr size_t kLeastPooledBytes = size_t{64} << 10U;
constexpr size_t kAllowanceBytes = size_t{32} << 20U;
constexpr size_t kLeastHugePagedBytes = size_t{4} << 20U;
// A block this many times too large is not taken, or each result that is made with a larger
// temporary would go on holding the room of that.
constexpr size_t kWastefulOversize = 2;

// Eight sizes an octave, so that shapes which grow a little find the same blocks.
size_t rounded_size(size_t bytes) {
  const size_t step = std::bit_floor(bytes) / 8;
  return (bytes + step - 1) / step * step;
}

void* map_pages(size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    throw Error("out of memory for a tensor of {} MiB; try a smaller batch_size", bytes >> 20U);
  }
  if (bytes >= kLeastHugePagedBytes) madvise(address, bytes, MADV_HUGEPAGE);
  ++layer_counters.fresh_blocks;
  return address;
}

}  // namespace

BlockPool::~BlockPool() { shrink_idle_to(0); }

void* BlockPool::allocate(size_t bytes) {
  if (bytes < kLeastPooledBytes) return operator new(bytes, kAlignment);
  const std::scoped_lock lock(mutex_);
  const Block block = take_block(rounded_size(bytes));
  in_use_.emplace(block.address, block.bytes);
  used_bytes_ += block.bytes;
  peak_used_bytes_ = std::max(peak_used_bytes_, used_bytes_);
  shrink_idle_to(2 * peak_used_bytes_ + kAllowanceBytes - used_bytes_);
  ASAN_POISON_MEMORY_REGION(block.address, block.bytes);
  ASAN_UNPOISON_MEMORY_REGION(block.address, bytes);
  return block.address;
}

void BlockPool::release(void* address, size_t bytes) {
  if (bytes < kLeastPooledBytes) {
    operator delete(address, kAlignment);
    return;
  }
  const std::scoped_lock lock(mutex_);
  const size_t true_bytes = in_use_.extract(address).mapped();
  ASAN_POISON_MEMORY_REGION(address, true_bytes);
  idle_.push_back({address, true_bytes});
  used_bytes_ -= true_bytes;
  idle_bytes_ += true_bytes;
}

void BlockPool::release_idle() {
  const std::scoped_lock lock(mutex_);
  shrink_idle_to(0);
  peak_used_bytes_ = used_bytes_;
}

size_t BlockPool::held_bytes() {
  const std::scoped_lock lock(mutex_);
  return used_bytes_ + idle_bytes_;
}

// The best fit; among equals the last released, which is the likeliest to be in the cache.
BlockPool::Block BlockPool::take_block(size_t bytes) {
  auto best = idle_.end();
  for (auto block = idle_.begin(); block != idle_.end(); ++block) {
    const size_t most = best == idle_.end() ? bytes * kWastefulOversize - 1 : best->bytes;
    if (block->bytes >= bytes && block->bytes <= most) best = block;
  }
  if (best == idle_.end()) return {map_pages(bytes), bytes};
  const Block block = *best;
  idle_.erase(best);
  idle_bytes_ -= block.bytes;
  return block;
}

void BlockPool::shrink_idle_to(size_t bytes) {
  auto block = idle_.begin();
  for (; idle_bytes_ > bytes; ++block) {
    ASAN_UNPOISON_MEMORY_REGION(block->address, block->bytes);
    munmap(block->address, block->bytes);
    idle_bytes_ -= block->bytes;
  }
  idle_.erase(idle_.begin(), block);
}

}  // namespace wring::cpu
