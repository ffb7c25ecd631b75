#include "worker/comm/work_trace.h"

#include <fmt/ranges.h>

#include <array>

#include "core/base/error.h"

namespace wring {

void WorkTrace::write_to(const std::string& path) {
  file_.open(path);
  if (!file_) throw InputError("WRING_TRACE: cannot write {}", path);
}

WorkTrace::Span::Span(WorkTrace& trace, Kind kind, int64_t amount, std::string name)
    : trace_(trace),
      is_recorded_(trace.open_spans_++ == 0 && trace.file_.is_open()),
      kind_(kind),
      amount_(amount),
      name_(std::move(name)) {
  const bool has_tasks = kind <= Kind::kDealtTasks;
  if (is_recorded_ && has_tasks) task_seconds_.resize(amount);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the format is fixed
WorkTrace::Span::~Span() {
  constexpr std::array kNames{"batches",    "tasks",     "dealt tasks",  "all-reduce",
                              "all-gather", "broadcast", "sum to owners"};
  --trace_.open_spans_;
  if (!is_recorded_) return;
  trace_.file_ << fmt::format("{}\t{:.6f}\t{}\t{:.6f}\t{}\n", kNames[static_cast<size_t>(kind_)],
                              clock_.seconds(), amount_, fmt::join(task_seconds_, ","), name_);
}

void WorkTrace::Span::time(int64_t task, const std::function<void()>& work) {
  const Stopwatch clock;
  work();
  if (!task_seconds_.empty()) task_seconds_[task] = clock.seconds();
}

}  // namespace wring
