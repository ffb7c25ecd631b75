#pragma once

#include <string>
#include <thread>

namespace wring {

// Prints an error and ends this process with status 1, on which the launcher ends the other ranks.
// It is for failures that the ranks cannot agree on, since the way between them is what failed.
[[noreturn]] void end_job(const std::string& message);

// Ends the job with `message`, unless it is destroyed in time. It guards calls that may never
// return.
class Deadline {
 public:
  Deadline(double seconds, std::string message);

 private:
  std::jthread watcher_;
};

}  // namespace wring
