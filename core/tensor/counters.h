#pragma once

#include <atomic>
#include <cstdint>

namespace wring {

// Work that layers.h should do once or never, counted over the whole process. Running a network a
// second time adds no plans and no packed weights, and a layout copy only for a row-major input.
struct LayerCounters {
  std::atomic<int64_t> plans = 0;
  std::atomic<int64_t> packed_weights = 0;
  std::atomic<int64_t> layout_copies = 0;
  std::atomic<int64_t> fresh_blocks = 0;  // large blocks that the CPU's pool had to get anew
};

inline LayerCounters layer_counters;

}  // namespace wring
