#include "coordinator/warnings.h"

#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>

#include <mutex>
#include <set>

namespace wring {

class WarningRecord::Sink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  std::vector<std::string> lines() {
    const std::scoped_lock lock(mutex_);
    return lines_;
  }

 protected:
  void sink_it_(const spdlog::details::log_msg& message) override {
    const std::string line(message.payload.begin(), message.payload.end());
    if (seen_.insert(line).second) lines_.push_back(line);
  }
  void flush_() override {}

 private:
  std::vector<std::string> lines_;
  std::set<std::string> seen_;
};

WarningRecord::WarningRecord() : sink_(std::make_shared<Sink>()) {
  sink_->set_level(spdlog::level::warn);
  spdlog::default_logger()->sinks().push_back(sink_);
}

WarningRecord::~WarningRecord() { std::erase(spdlog::default_logger()->sinks(), sink_); }

std::vector<std::string> WarningRecord::lines() const { return sink_->lines(); }

}  // namespace wring
