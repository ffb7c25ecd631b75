#include "core/tensor/cpu/threads.h"

#include <omp.h>

#include <algorithm>

#include "core/tensor/device.h"

// ThreadSanitizer cannot see OpenMP's forks and joins, so it is told of them.
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define WRING_HAPPENS_BEFORE(event) __tsan_release(&(event))
#define WRING_HAPPENS_AFTER(event) __tsan_acquire(&(event))
#else
#define WRING_HAPPENS_BEFORE(event)
#define WRING_HAPPENS_AFTER(event)
#endif

namespace wring {
namespace {

thread_local int thread_count = 0;  // zero until OpenMP has been told
thread_local int steady_scopes = 0;

}  // namespace

void set_cpu_threads(int count) {
  thread_count = std::max(count, 1);
  omp_set_num_threads(cpu::library_threads());
}

SteadyKernels::SteadyKernels() {
  ++steady_scopes;
  set_cpu_threads(cpu::threads());
}

SteadyKernels::~SteadyKernels() {
  --steady_scopes;
  set_cpu_threads(cpu::threads());
}

bool cpu::is_steady() { return steady_scopes > 0; }

int cpu::library_threads() { return is_steady() ? 1 : threads(); }

int cpu::threads() {
  if (thread_count == 0) set_cpu_threads(1);
  return thread_count;
}

[[gnu::no_sanitize_thread]] void cpu::parallel_for(
    int64_t count, int64_t item_size, const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t kLeastElementsPerThread = 1 << 15;
  const int64_t parts =
      std::min({int64_t{threads()}, count, count * item_size / kLeastElementsPerThread});
  if (parts <= 1) {
    body(0, count);
    return;
  }
  [[maybe_unused]] char forked = 0;
  [[maybe_unused]] char joined = 0;
  WRING_HAPPENS_BEFORE(forked);
  // The whole team starts, because OpenMP would end the threads that a smaller team left out.
#pragma omp parallel for schedule(static) num_threads(threads())
  for (int64_t part = 0; part < parts; ++part) {
    WRING_HAPPENS_AFTER(forked);
    body(count * part / parts, count * (part + 1) / parts);
    WRING_HAPPENS_BEFORE(joined);
  }
  WRING_HAPPENS_AFTER(joined);
}

}  // namespace wring
