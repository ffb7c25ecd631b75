#include <fcntl.h>
#include <fmt/ranges.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "core/stats/metric.h"

namespace wring {
namespace {

constexpr const char* kBlank = " \t\r\n";

bool is_program(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

bool is_on_path(const std::string& program) {
  const char* path = std::getenv("PATH");
  std::istringstream folders(path == nullptr ? "/bin:/usr/bin" : path);
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (is_program(std::filesystem::path(folder) / program)) return true;
  }
  return false;
}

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

// Reads to the end, and keeps the last line that is not blank.
std::string read_last_line(int descriptor) {
  constexpr size_t kKeptBytes = 4096;
  std::string tail;
  std::array<char, kKeptBytes> block{};
  for (ssize_t count = 0; (count = read(descriptor, block.data(), block.size())) != 0;) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) break;
    if (tail.size() > kKeptBytes) tail.erase(0, tail.size() - kKeptBytes);
    tail.append(block.data(), count);
  }
  tail.erase(tail.find_last_not_of(kBlank) + 1);
  return tail.substr(tail.find_last_of("\r\n") + 1);
}

struct Outcome {
  int status = 0;  // as waitpid gives it
  std::string last_line;
};

Outcome run_program(std::vector<std::string> words) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  std::array<int, 2> pipe_ends{};
  if (pipe2(pipe_ends.data(), O_CLOEXEC) != 0) {
    throw Error("metric command: cannot make a pipe: {}", std::strerror(errno));
  }
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, pipe_ends[1], STDOUT_FILENO);
  // The signals that wring defers are to end the program, so that nobody waits for it.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  pid_t child = 0;
  const int failure = posix_spawnp(&child, arguments[0], &actions, &attributes, arguments.data(),
                                   environment_without_launcher().data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(pipe_ends[1]);
  Outcome outcome = {.last_line = read_last_line(pipe_ends[0])};
  close(pipe_ends[0]);
  if (failure != 0) {
    throw InputError(
        "metric command: cannot start '{}': {}; a script needs a #! line that names "
        "its interpreter",
        words[0], std::strerror(failure));
  }
  while (waitpid(child, &outcome.status, 0) < 0 && errno == EINTR) {
  }
  return outcome;
}

}  // namespace

void check_command(const MetricOptions& options) {
  if (options.command.empty()) {
    throw InputError("metric command: no program is given; add `command: [program, argument]`");
  }
  const std::string& program = options.command.front();
  if (program.find('/') != std::string::npos ? is_program(program) : is_on_path(program)) return;
  throw InputError("metric command: cannot find an executable program '{}'; {}", program,
                   program.find(' ') != std::string::npos
                       ? "no shell reads the command, so list its words: [program, argument]"
                       : "give its path, and check that it may be executed");
}

double run_command(const MetricOptions& options, const std::filesystem::path& model) {
  check_command(options);
  std::vector<std::string> words = options.command;
  words.push_back(model.string());
  const std::string shown = fmt::format("metric command: `{}`", fmt::join(words, " "));
  const auto [status, line] = run_program(words);
  if (WIFSIGNALED(status)) throw Error("{} was killed by signal {}", shown, WTERMSIG(status));
  if (WEXITSTATUS(status) != 0) throw Error("{} failed with status {}", shown, WEXITSTATUS(status));

  char* end = nullptr;
  const double value = std::strtod(line.c_str(), &end);
  if (line.empty() || *end != '\0' || !std::isfinite(value)) {
    throw Error("{} must print a finite number, alone, on its last line, but printed {}", shown,
                line.empty() ? "nothing" : "'" + line + "'");
  }
  return value;
}

}  // namespace wring
