#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "worker/comm/deadline.h"

namespace wring {

// A thread that ends the job once this rank has been stuck for a time limit, or a check says that
// something else has. Any thread may call it.
class Watchdog {
 public:
  // Called kTicksPerLimit times in each limit. It must not wait. Once a fault has lasted that long,
  // it returns what to say of this rank: "has heard nothing from rank 3".
  using Check = std::function<std::optional<std::string>()>;

  // Starts it at the first call, with the limit of WRING_START_TIMEOUT. Throws InputError if that
  // is not valid.
  static Watchdog& of_this_process();

  void set_rank(int rank);
  // The recipe's limit. Ranks expect each other's heartbeats at their own pace, so call it on all
  // of them, straight after a collective. A rank with a GPU may wait for that without running.
  void set_limit(double seconds, bool uses_gpu);
  // Replaces the check, which may be null. The old one is not running on return.
  void set_check(Check check);
  // Puts the limit on a call in which no check can be made. `fault` is as from a Check.
  Deadline deadline(const std::string& fault);

 private:
  Watchdog();
  void watch(const std::stop_token& stop);
  std::string describe(const std::string& fault) const;

  std::mutex mutex_;
  std::condition_variable_any limit_changed_;
  int rank_ = 0;
  double seconds_;
  const char* setting_;  // where `seconds_` came from
  bool uses_gpu_ = false;
  Check check_;
  std::jthread thread_;  // last, so that it is joined first
};

}  // namespace wring
