#include "core/stats/metrics/program.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <map>
#include <optional>
#include <utility>

#include "core/base/error.h"
#include "core/base/printable.h"
#include "core/base/stopwatch.h"

namespace wring {
namespace {

constexpr size_t kLongestLine = 4096;
constexpr int kMillisecondsBetweenLooks = 20;
// Something that the program has left running may hold its output open for ever.
constexpr double kSecondsForLastOutput = 2;

// With the launcher's variables, a program that uses MPI would take itself for one of our ranks.
std::vector<char*> environment_without_launcher() {
  constexpr std::array kPrefixes = {"OMPI_", "OPAL_", "PRTE_", "PMIX_", "PMI_", "SLURM_STEP_"};
  // These say where the library is installed, and who may run it, not which job this is.
  constexpr std::array kKept = {"OPAL_PREFIX=", "OMPI_ALLOW_RUN_AS_ROOT"};
  std::vector<char*> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const auto begins = [&](const char* prefix) {
      return std::string_view(*entry).starts_with(prefix);
    };
    if (std::ranges::none_of(kPrefixes, begins) || std::ranges::any_of(kKept, begins)) {
      variables.push_back(*entry);
    }
  }
  variables.push_back(nullptr);
  return variables;
}

class Pipe {
 public:
  Pipe() {
    if (pipe2(ends_.data(), O_CLOEXEC) != 0) {
      throw Error("cannot make a pipe: {}", std::strerror(errno));
    }
  }
  ~Pipe() {
    close_reader();
    close_writer();
  }
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;

  // Negative once closed.
  int reader() const { return ends_[0]; }
  int writer() const { return ends_[1]; }
  void close_reader() { close(std::exchange(ends_[0], -1)); }
  void close_writer() { close(std::exchange(ends_[1], -1)); }

  // Appends what has come, and closes the reader at the end.
  void read_into(std::string& text) {
    std::array<char, kLongestLine> block{};
    const ssize_t count = read(reader(), block.data(), block.size());
    if (count > 0) text.append(block.data(), count);
    if (count == 0 || (count < 0 && errno != EINTR)) close_reader();
  }

 private:
  std::array<int, 2> ends_{};
};

// `group` is 0 for a new one. A standard stream that is not among `streams` is /dev/null.
pid_t spawn_in_group(std::vector<std::string> words, pid_t group,
                     const std::map<int, int>& streams) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (streams.contains(stream)) {
      posix_spawn_file_actions_adddup2(&actions, streams.at(stream), stream);
    } else {
      posix_spawn_file_actions_addopen(&actions, stream, "/dev/null", O_RDWR, 0);
    }
  }
  // The signals that wring defers are to end the program, so that nobody waits for it.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setpgroup(&attributes, group);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
  pid_t child = 0;
  const int failure = posix_spawnp(&child, arguments[0], &actions, &attributes, arguments.data(),
                                   environment_without_launcher().data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (failure == 0) return child;
  throw InputError("cannot start '{}': {}; a script needs a #! line that names its interpreter",
                   words[0], std::strerror(failure));
}

int wait_for_process(pid_t process) {
  int status = 0;
  while (waitpid(process, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

// Ctrl-C and the launchers' signals go to wring's group, and so miss this one. Its leader therefore
// waits on a pipe, which closes when wring ends, and then kills it.
class ProcessGroup {
 public:
  ProcessGroup()
      : leader_(spawn_in_group({"/bin/sh", "-c", "trap '' USR1; read -r line; kill -s KILL 0"}, 0,
                               {{STDIN_FILENO, lifeline_.reader()}})) {}
  // The other members, such as a server that the program has started, are left running.
  ~ProcessGroup() {
    kill(leader_, SIGKILL);
    wait_for_process(leader_);
  }
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;

  pid_t id() const { return leader_; }

 private:
  Pipe lifeline_;
  pid_t leader_;
};

bool is_sigusr1_waiting() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGUSR1) == 1;
}

// Takes whole lines from `text`, so that no character is cut in two. Progress bars end theirs with
// a carriage return.
void pass_errors_on(std::string& text, bool is_last) {
  const bool takes_all = is_last || text.size() > 2 * kLongestLine;
  const size_t end = takes_all ? text.size() : text.find_last_of("\r\n") + 1;
  std::fputs(printable(std::string_view(text).substr(0, end), "\n\r\t").c_str(), stderr);
  text.erase(0, end);
}

}  // namespace

ProgramOutcome run_program(const std::vector<std::string>& words, double seconds) {
  const ProcessGroup group;
  Pipe output;
  Pipe errors;
  const pid_t child = spawn_in_group(
      words, group.id(), {{STDOUT_FILENO, output.writer()}, {STDERR_FILENO, errors.writer()}});
  output.close_writer();
  errors.close_writer();

  ProgramOutcome outcome;
  std::string tail;
  std::string complaints;
  const Stopwatch since_start;
  std::optional<Stopwatch> since_end;
  bool is_interrupted = false;
  while (!since_end || (std::max(output.reader(), errors.reader()) >= 0 &&
                        since_end->seconds() < kSecondsForLastOutput)) {
    std::array<pollfd, 2> ends = {{{output.reader(), POLLIN, 0}, {errors.reader(), POLLIN, 0}}};
    poll(ends.data(), ends.size(), kMillisecondsBetweenLooks);
    if (ends[0].revents != 0) {
      if (tail.size() > kLongestLine) tail.erase(0, tail.size() - kLongestLine);
      output.read_into(tail);
    }
    if (ends[1].revents != 0) errors.read_into(complaints);
    pass_errors_on(complaints, false);
    if (since_end) continue;
    if (waitpid(child, &outcome.status, WNOHANG) != 0) {
      since_end.emplace();
    } else if (since_start.seconds() > seconds) {
      killpg(group.id(), SIGKILL);
      kill(child, SIGKILL);  // in case it has left the group
      outcome = {.status = wait_for_process(child), .timed_out = true};
      since_end.emplace();
    } else if (!is_interrupted && is_sigusr1_waiting()) {
      is_interrupted = true;
      killpg(group.id(), SIGUSR1);
    }
  }
  pass_errors_on(complaints, true);
  tail.erase(tail.find_last_not_of(" \t\r\n") + 1);
  outcome.last_line = tail.substr(tail.find_last_of("\r\n") + 1);
  return outcome;
}

}  // namespace wring
