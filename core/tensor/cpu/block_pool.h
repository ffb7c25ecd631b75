#pragma once

#include <cstddef>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace wring::cpu {

// Host memory, aligned to 64 bytes. Large blocks are kept for reuse, since fresh pages cost a fault
// each; the pool holds at most twice what was ever in use at once, plus a fixed allowance. Threads
// may share it.
class BlockPool {
 public:
  BlockPool() = default;
  ~BlockPool();
  BlockPool(const BlockPool&) = delete;
  BlockPool& operator=(const BlockPool&) = delete;

  void* allocate(size_t bytes);
  void release(void* address, size_t bytes);
  void release_idle();

  // Of large blocks, in use or idle.
  size_t held_bytes();

 private:
  struct Block {
    void* address;
    size_t bytes;
  };

  Block take_block(size_t bytes);
  void shrink_idle_to(size_t bytes);

  std::mutex mutex_;
  std::vector<Block> idle_;                   // the longest idle first
  std::unordered_map<void*, size_t> in_use_;  // true sizes, which may exceed what was asked for
  size_t idle_bytes_ = 0;
  size_t used_bytes_ = 0;
  size_t peak_used_bytes_ = 0;
};

}  // namespace wring::cpu
