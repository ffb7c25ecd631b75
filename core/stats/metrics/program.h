#pragma once

#include <string>
#include <vector>

namespace wring {

struct ProgramOutcome {
  int status = 0;         // as waitpid gives it
  std::string last_line;  // of its standard output, among those that are not blank
  bool timed_out = false;
};

// Runs a program outside the MPI job, in a process group of its own, and passes its standard error
// on. The whole group is killed after `seconds`, or if wring ends first, however that happens. It
// also gets a SIGUSR1 that is waiting for wring. Throws InputError if it cannot be started.
ProgramOutcome run_program(const std::vector<std::string>& words, double seconds);

}  // namespace wring
