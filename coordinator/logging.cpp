#include "coordinator/logging.h"

#include <spdlog/sinks/callback_sink.h>
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <cstdio>
#include <sstream>

namespace wring {
namespace {

// In memory, since the output folder is not touched until the checks have passed.
std::ostringstream& transcript() {
  static std::ostringstream stream;
  return stream;
}

void show(const spdlog::details::log_msg& message) {
  fmt::print(stderr, "{}{}\n", message.level >= spdlog::level::warn ? "warning: " : "",
             message.payload);
}

}  // namespace

void start_logging(bool is_coordinator) {
  const auto screen = std::make_shared<spdlog::sinks::callback_sink_mt>(show);
  screen->set_level(spdlog::level::info);
  const auto record = std::make_shared<spdlog::sinks::ostream_sink_mt>(transcript());
  record->set_pattern("%Y-%m-%d %T.%e %l: %v");

  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("wring", spdlog::sinks_init_list{screen, record}));
  spdlog::set_level(is_coordinator ? spdlog::level::debug : spdlog::level::off);
}

std::string take_log_transcript() { return std::move(transcript()).str(); }

}  // namespace wring
