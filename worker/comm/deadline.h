#pragma once

#include <string>
#include <thread>

namespace wring {

// Time limits are counted in waits, and not read from a clock, so that a job that is suspended for
// a day loses only one tick.
constexpr int kTicksPerLimit = 20;

std::string host_name();

// Prints an error and ends this process with status 1, on which the launcher ends the other ranks.
// It is for failures that the ranks cannot agree on, since the way between them is what failed.
[[noreturn]] void end_job(const std::string& message);

// Has end_job() call `abort`, from whichever thread, to tell the launcher before this process ends.
// It may be null.
void set_job_abort(void (*abort)());

// Ends the job with `message`, unless it is destroyed in time. It guards calls that may never
// return.
class Deadline {
 public:
  Deadline(double seconds, std::string message);

 private:
  std::jthread watcher_;
};

}  // namespace wring
