#pragma once

#include <cstdint>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

#include "core/base/stopwatch.h"

namespace wring {

// What a rank does that more ranks would share, or would have to send; all else is serial. From it,
// bench/scaling.py projects a job to other rank counts. Each span is a line of the file: its kind,
// its seconds, its amount, the seconds of each batch or task with commas between them, and its
// name, between tabs.
class WorkTrace {
 public:
  // The amount is a count of batches or tasks, or else of bytes.
  enum class Kind : uint8_t {
    kBatches,
    kTasks,       // for whichever rank is free
    kDealtTasks,  // for the ranks in turn
    kAllReduce,
    kAllGather,
    kBroadcast,
    kSumToOwners,
  };

  // Until then it records nothing. Throws InputError if the file cannot be written.
  void write_to(const std::string& path);

  // For the team's thread. One that begins within another is not recorded.
  class Span {
   public:
    Span(WorkTrace& trace, Kind kind, int64_t amount, std::string name = "");
    ~Span();
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;

    // Times the work of one batch or task. Threads may call it at once.
    void time(int64_t task, const std::function<void()>& work);

   private:
    WorkTrace& trace_;
    bool is_recorded_;
    Kind kind_;
    int64_t amount_;
    std::string name_;
    std::vector<double> task_seconds_;
    Stopwatch clock_;
  };

 private:
  std::ofstream file_;
  int open_spans_ = 0;
};

}  // namespace wring
