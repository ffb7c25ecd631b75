#include "coordinator/scheduler.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <indicators/progress_bar.hpp>

#include "coordinator/format.h"
#include "coordinator/stopwatch.h"
#include "core/base/error.h"
#include "core/base/log.h"

namespace wring {
namespace {

// A line that wraps cannot be redrawn in place.
size_t bar_width(const std::string& activity) {
  constexpr int64_t kWidest = 30;
  constexpr int64_t kFigures = 34;  // the brackets, the percentage, and times of over an hour
  winsize terminal{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &terminal) != 0 || terminal.ws_col == 0) return kWidest;
  return std::clamp<int64_t>(terminal.ws_col - std::ssize(activity) - kFigures, 1, kWidest);
}

class Progress {
 public:
  Progress(std::string activity, int64_t samples, std::string unit)
      : activity_(std::move(activity)), samples_(samples), unit_(std::move(unit)) {
    if (isatty(STDERR_FILENO) == 0) return;
    namespace option = indicators::option;
    bar_.emplace(option::BarWidth{bar_width(activity_)}, option::PrefixText{activity_ + " "},
                 option::MaxProgress{static_cast<size_t>(samples)}, option::ShowPercentage{true},
                 option::ShowElapsedTime{true}, option::ShowRemainingTime{true},
                 option::Stream{std::cerr});
    bar_->set_progress(0);
  }

  ~Progress() {
    if (bar_ && !bar_->is_completed()) std::cerr << '\n';
  }

  void show(int64_t done) {
    constexpr double kSecondsBetweenLines = 10;
    if (bar_) {
      if (!bar_->is_completed()) bar_->set_progress(done);
    } else if (since_line_.seconds() >= kSecondsBetweenLines && done > 0 && done < samples_) {
      since_line_ = {};
      log_info(fmt::format("{}: {} of {} {}, about {:.0f} s left", activity_, done, samples_, unit_,
                           since_start_.seconds() * (samples_ - done) / done));
    }
  }

 private:
  std::string activity_;
  int64_t samples_;
  std::string unit_;
  Stopwatch since_start_;
  Stopwatch since_line_;
  std::optional<indicators::ProgressBar> bar_;
};

class StridedBatches : public BatchSource {
 public:
  StridedBatches(int64_t first, int64_t stride, int64_t end, std::unique_ptr<Progress> progress)
      : next_(first), stride_(stride), end_(end), progress_(std::move(progress)) {}

  std::optional<int64_t> next() override {
    const int64_t batch = next_.fetch_add(stride_);
    return batch < end_ ? std::optional(batch) : std::nullopt;
  }

  void show_progress(int64_t samples_done) override {
    if (progress_) progress_->show(samples_done);
  }

 private:
  std::atomic<int64_t> next_;
  int64_t stride_;
  int64_t end_;
  std::unique_ptr<Progress> progress_;  // null except on rank 0
};

}  // namespace

std::unique_ptr<BatchSource> RoundRobinScheduler::deal(const std::string& activity, int64_t batches,
                                                       int64_t samples) {
  log_info(fmt::format("{}: {} in {}", activity, count_of(samples, "sample"),
                       count_of(batches, "batch", "batches")));
  return std::make_unique<StridedBatches>(
      rank_, ranks_, batches,
      rank_ == 0 ? std::make_unique<Progress>(activity, samples, "samples") : nullptr);
}

std::unique_ptr<BatchSource> RoundRobinScheduler::deal_tasks(const std::string& activity,
                                                             int64_t tasks) {
  log_info(fmt::format("{}: {}", activity, count_of(tasks, "task")));
  return std::make_unique<StridedBatches>(
      rank_, ranks_, tasks,
      rank_ == 0 ? std::make_unique<Progress>(activity, tasks, "tasks") : nullptr);
}

}  // namespace wring
