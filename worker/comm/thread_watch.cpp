#include "worker/comm/thread_watch.h"

#include <poll.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>

#include "worker/comm/deadline.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

// A thread that waits for a dead file server wakes now and then, to ask again. This much is a
// millisecond in five minutes.
constexpr double kIdleNanosecondsPerSecond = 3000;

// System calls whose first argument is a descriptor, and those whose second is a path.
constexpr std::array kDescriptorCalls = {SYS_read,     SYS_pread64, SYS_readv,     SYS_write,
                                         SYS_pwrite64, SYS_writev,  SYS_fsync,     SYS_fdatasync,
                                         SYS_fstat,    SYS_close,   SYS_ftruncate, SYS_getdents64};
constexpr std::array kPathCalls = {SYS_openat, SYS_newfstatat, SYS_statx, SYS_faccessat};

constexpr int kStateField = 3;
constexpr int kPageFaultsField = 10;

// Through /proc, since the address is no longer valid if the call has just returned.
std::string text_at(uint64_t address) {
  std::ifstream memory("/proc/self/mem");
  memory.seekg(static_cast<std::streamoff>(address));
  std::string text;
  std::getline(memory, text, '\0');
  return text;
}

// Libraries' threads wait for ever on devices, and on pipes and sockets, which have no path.
std::string ordinary_file(uint64_t descriptor) {
  std::error_code ignored;
  const std::string file = fs::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored);
  const bool is_special =
      std::ranges::any_of(std::array{"/dev/", "/proc/", "/sys/"},
                          [&](const char* top) { return file.starts_with(top); });
  return descriptor > STDERR_FILENO && file.starts_with('/') && !is_special ? file : "";
}

std::string content_of(const fs::path& file) {
  std::string content;
  std::getline(std::ifstream(file), content, '\0');
  return content;
}

// Counts from 1, as proc(5) does. The second field, a name in brackets, may hold spaces.
std::string status_field(const fs::path& thread, int number) {
  const std::string status = content_of(thread / "stat");
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string field;
  for (int read = 2; read < number; ++read) fields >> field;
  return field;
}

ThreadWatch::Obstacle find_obstacle(const fs::path& thread, bool has_run) {
  int call = -1;
  uint64_t first = 0;
  uint64_t second = 0;
  std::ifstream(thread / "syscall") >> call >> std::hex >> first >> second;
  // Looking a file up is never long work, however often the kernel retries it. A thread that opens
  // the same file again and again reads it in between.
  if (std::ranges::count(kPathCalls, call) != 0) {
    return {text_at(second), content_of(thread / "io") + status_field(thread, kPageFaultsField)};
  }
  if (has_run) return {};
  std::string file = std::ranges::count(kDescriptorCalls, call) != 0 ? ordinary_file(first) : "";
  // As in reading a page of a mapped file, which is no system call.
  const bool is_uninterruptible = status_field(thread, kStateField) == "D";
  return {file.empty() && is_uninterruptible ? "a file system or a device" : std::move(file)};
}

bool has_child() {
  siginfo_t ignored{};
  return waitid(P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT) == 0;
}

// As by a pager, or a terminal on hold.
bool output_is_held() {
  std::array<pollfd, 2> streams = {{{STDOUT_FILENO, POLLOUT, 0}, {STDERR_FILENO, POLLOUT, 0}}};
  return poll(streams.data(), streams.size(), 0) < std::ssize(streams);
}

}  // namespace

std::optional<std::string> ThreadWatch::look(double tick_seconds, bool may_idle) {
  const auto noise =
      static_cast<int64_t>(kIdleNanosecondsPerSecond * tick_seconds * kTicksPerLimit);
  std::map<std::string, Thread> known = std::exchange(threads_, {});
  bool any_ran = false;
  std::error_code failure;
  for (fs::directory_iterator entry("/proc/self/task", failure), end; entry != end;
       entry.increment(failure)) {
    const std::string id = entry->path().filename();
    if (id == std::to_string(syscall(SYS_gettid))) continue;
    Thread& thread = threads_[id] = std::move(known[id]);
    int64_t used = 0;  // stays 0 if the kernel does not count it
    std::ifstream(entry->path() / "schedstat") >> used;
    const bool has_run = used == 0 || used - thread.cpu_nanoseconds > noise;
    if (has_run) thread.cpu_nanoseconds = used;
    any_ran |= has_run;

    Obstacle obstacle = find_obstacle(entry->path(), has_run);
    const bool is_still_blocked = !obstacle.name.empty() && obstacle == thread.obstacle;
    thread.blocked_ticks = is_still_blocked ? thread.blocked_ticks + 1 : 0;
    thread.obstacle = std::move(obstacle);
    if (thread.blocked_ticks >= kTicksPerLimit) return "blocked on " + thread.obstacle.name;
  }

  const bool is_idle =
      !threads_.empty() && !any_ran && !may_idle && !has_child() && !output_is_held();
  idle_ticks_ = is_idle ? idle_ticks_ + 1 : 0;
  if (idle_ticks_ < kTicksPerLimit) return std::nullopt;
  return "doing nothing";
}

}  // namespace wring
