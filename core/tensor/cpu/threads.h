#pragma once

#include <cstdint>
#include <functional>

namespace wring::cpu {

// The calling thread's setting; see set_cpu_threads.
int threads();
// Whether the calling thread has SteadyKernels.
bool is_steady();
// Those that oneDNN plans for. OpenMP agrees with it from the first call on.
int library_threads();

// Calls body(begin, end) on ranges that cover [0, count), in parallel if that pays. `item_size` is
// about how many elements one item touches. `body` must not throw.
void parallel_for(int64_t count, int64_t item_size,
                  const std::function<void(int64_t, int64_t)>& body);

}  // namespace wring::cpu
