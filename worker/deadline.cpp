#include "worker/deadline.h"

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace wring {

void end_job(const std::string& message) {
  std::fprintf(stderr, "error: %s\n", message.c_str());
  std::_Exit(EXIT_FAILURE);
}

Deadline::Deadline(double seconds, std::string message)
    : watcher_([seconds, message = std::move(message)](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                               [] { return false; });
        if (!stop.stop_requested()) end_job(message);
      }) {}

}  // namespace wring
