#include "worker/comm/deadline.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "core/base/printable.h"
#include "worker/comm/communicator.h"

namespace wring {
namespace {

std::atomic<void (*)()> job_abort = nullptr;

void kill_descendants(pid_t process) {
  std::error_code failure;
  const std::string threads = "/proc/" + std::to_string(process) + "/task";
  for (std::filesystem::directory_iterator thread(threads, failure), end; thread != end;
       thread.increment(failure)) {
    std::ifstream children(thread->path() / "children");
    for (pid_t child = 0; children >> child;) {
      kill(child, SIGSTOP);  // so that it starts no more
      kill_descendants(child);
      kill(child, SIGKILL);
    }
  }
}

}  // namespace

void set_job_abort(void (*abort)()) { job_abort = abort; }

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

void end_job(const std::string& message) {
  // Standard error or the launcher may itself be what is stuck.
  std::thread([] {
    std::this_thread::sleep_for(std::chrono::seconds(5));
    std::_Exit(EXIT_FAILURE);
  }).detach();
  // Another thread may hold the lock of `stderr`.
  const std::string line = "error: " + printable(message) + "\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
  // A launcher leaves the programs of a rank that ends by itself. Without a launcher, a child may
  // be the shell's `2> >(tee log)`.
  if (started_by_launcher()) kill_descendants(getpid());
  if (const auto abort = job_abort.load()) abort();
  std::_Exit(EXIT_FAILURE);
}

Deadline::Deadline(double seconds, std::string message)
    : watcher_([seconds, message = std::move(message)](const std::stop_token& stop) {
        const std::chrono::duration<double> tick(seconds / kTicksPerLimit);
        std::mutex mutex;
        std::unique_lock lock(mutex);
        for (int ticks = 0; ticks < kTicksPerLimit; ++ticks) {
          std::condition_variable_any().wait_for(lock, stop, tick, [] { return false; });
          if (stop.stop_requested()) return;
        }
        end_job(message);
      }) {}

}  // namespace wring
