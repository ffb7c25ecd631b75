#include "worker/comm/watchdog.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "core/base/error.h"
#include "worker/comm/thread_watch.h"

namespace wring {
namespace {

constexpr const char* kStartVariable = "WRING_START_TIMEOUT";
constexpr double kStartSeconds = 300;
// A busy host keeps a healthy process waiting for a fair part of this.
constexpr double kLeastSeconds = 1;
constexpr double kMostSeconds = 1e6;

double read_start_limit() {
  const char* text = std::getenv(kStartVariable);
  if (text == nullptr || *text == '\0') return kStartSeconds;
  char* end = nullptr;
  const double seconds = std::strtod(text, &end);
  if (*end == '\0' && seconds >= kLeastSeconds && seconds <= kMostSeconds) return seconds;
  throw InputError("{} must be a number of seconds from {} to {}, and not '{}'", kStartVariable,
                   kLeastSeconds, kMostSeconds, text);
}

}  // namespace

Watchdog& Watchdog::of_this_process() {
  static Watchdog watchdog;
  return watchdog;
}

Watchdog::Watchdog()
    : seconds_(read_start_limit()),
      setting_(kStartVariable),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void Watchdog::set_rank(int rank) {
  const std::scoped_lock lock(mutex_);
  rank_ = rank;
}

void Watchdog::set_limit(double seconds, bool uses_gpu) {
  const std::scoped_lock lock(mutex_);
  seconds_ = std::max(seconds, kLeastSeconds);
  setting_ = "communication.timeout";
  uses_gpu_ = uses_gpu;
  limit_changed_.notify_one();
}

void Watchdog::set_check(Check check) {
  const std::scoped_lock lock(mutex_);
  check_ = std::move(check);
}

Deadline Watchdog::deadline(const std::string& fault) {
  const std::scoped_lock lock(mutex_);
  return {seconds_, describe(fault)};
}

std::string Watchdog::describe(const std::string& fault) const {
  return fmt::format("rank {} on {} {} for {} s ({})", rank_, host_name(), fault, seconds_,
                     setting_);
}

void Watchdog::watch(const std::stop_token& stop) {
  ThreadWatch threads;
  std::unique_lock lock(mutex_);
  while (true) {
    const double limit = seconds_;
    const std::chrono::duration<double> tick(limit / kTicksPerLimit);
    if (limit_changed_.wait_for(lock, stop, tick, [&] { return seconds_ != limit; })) continue;
    if (stop.stop_requested()) return;
    if (const auto state = threads.look(tick.count(), uses_gpu_)) {
      end_job(describe("has been " + *state));
    }
    if (const auto fault = check_ ? check_() : std::nullopt) end_job(describe(*fault));
  }
}

}  // namespace wring
