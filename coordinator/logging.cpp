#include "coordinator/logging.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/callback_sink.h>
#include <spdlog/spdlog.h>

#include <cstdio>
#include <mutex>

#include "core/base/printable.h"

namespace wring {
namespace {

// In memory, since the output folder is not touched until the checks have passed.
struct Transcript {
  std::mutex mutex;
  std::string earlier;  // of the runs that this one goes on from
  std::string text;
};

Transcript& transcript() {
  static Transcript transcript;
  return transcript;
}

void transcribe(const spdlog::details::log_msg& message) {
  static spdlog::pattern_formatter formatter("%Y-%m-%d %T.%e %l: %v");
  const std::scoped_lock lock(transcript().mutex);
  spdlog::memory_buf_t line;
  formatter.format(message, line);
  transcript().text.append(printable({line.data(), line.size()}));
}

void show(const spdlog::details::log_msg& message) {
  fmt::print(stderr, "{}{}\n", message.level >= spdlog::level::warn ? "warning: " : "",
             printable({message.payload.data(), message.payload.size()}));
}

}  // namespace

void start_logging(bool is_coordinator) {
  const auto screen = std::make_shared<spdlog::sinks::callback_sink_mt>(show);
  screen->set_level(spdlog::level::info);
  const auto record = std::make_shared<spdlog::sinks::callback_sink_st>(transcribe);

  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("wring", spdlog::sinks_init_list{screen, record}));
  spdlog::set_level(is_coordinator ? spdlog::level::debug : spdlog::level::off);
}

void set_earlier_log(const std::string& log) { transcript().earlier = printable(log); }

std::string log_transcript() {
  const std::scoped_lock lock(transcript().mutex);
  return transcript().earlier + transcript().text;
}

void clear_log_transcript() {
  transcript().earlier.clear();
  transcript().text.clear();
}

}  // namespace wring
