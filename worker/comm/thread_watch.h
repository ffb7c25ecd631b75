#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace wring {

// Looks, through /proc, for signs that this process is alive but will never finish:
//   - a thread stays blocked on a file, whatever the others do; or
//   - no thread runs at all, though no child program or reader of the output is being waited for.
// Waiting for other ranks is neither, since MPI is polled.
class ThreadWatch {
 public:
  struct Obstacle {
    std::string name;       // empty if the thread is not blocked
    std::string work_done;  // changes if it has got past it in between
    bool operator==(const Obstacle&) const = default;
  };

  // Call it every `tick_seconds`, from a thread that does nothing else. Once a sign has lasted for
  // kTicksPerLimit calls, it describes it: "blocked on /data/7.png". With `may_idle`, only the
  // first sign counts.
  std::optional<std::string> look(double tick_seconds, bool may_idle);

 private:
  struct Thread {
    int64_t cpu_nanoseconds = 0;  // when it was last seen to have run
    Obstacle obstacle;
    int blocked_ticks = 0;
  };

  std::map<std::string, Thread> threads_;  // by id
  int idle_ticks_ = 0;
};

}  // namespace wring
