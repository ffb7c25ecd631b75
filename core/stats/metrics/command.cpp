#include <fmt/ranges.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <sstream>

#include "core/base/context.h"
#include "core/stats/metric.h"
#include "core/stats/metrics/program.h"

namespace wring {
namespace {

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
  ProgramOutcome outcome;
  in_context("metric command", [&] { outcome = run_program(words, options.timeout); });
  const auto& [status, line, timed_out] = outcome;
  if (timed_out) {
    throw Error(
        "{} was stopped at the time limit of {} s; if it needs longer, raise the metric's "
        "`timeout`",
        shown, options.timeout);
  }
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
