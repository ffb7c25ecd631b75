#pragma once

#include <memory>
#include <string>
#include <vector>

namespace wring {

// Keeps the warnings that rank 0 logs while it lives, for the report. Make and destroy it while no
// other thread logs.
class WarningRecord {
 public:
  WarningRecord();
  ~WarningRecord();
  WarningRecord(const WarningRecord&) = delete;
  WarningRecord& operator=(const WarningRecord&) = delete;

  // In order, each once.
  std::vector<std::string> lines() const;

 private:
  class Sink;
  std::shared_ptr<Sink> sink_;
};

}  // namespace wring
