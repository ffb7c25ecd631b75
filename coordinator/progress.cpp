#include "coordinator/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <indicators/progress_bar.hpp>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/printable.h"
#include "core/base/stopwatch.h"
#include "core/base/text.h"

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

// What a workload counts, in a user's words.
struct Unit {
  const char* name;
  int64_t samples = 1;  // in each
};

Unit unit_of(const Workload& workload) {
  if (workload.layers > 0) return {"layer", workload.samples / workload.layers};
  return {workload.is_tasks ? "task" : "sample"};
}

class Progress {
 public:
  Progress(std::string activity, int64_t samples, int64_t earlier, Unit unit)
      : activity_(std::move(activity)), samples_(samples), earlier_(earlier), unit_(unit) {
    if (isatty(STDERR_FILENO) == 0) return;
    namespace option = indicators::option;
    bar_.emplace(
        option::BarWidth{bar_width(activity_)}, option::PrefixText{printable(activity_, "") + " "},
        option::MaxProgress{static_cast<size_t>(samples)}, option::ShowPercentage{true},
        option::ShowElapsedTime{true}, option::ShowRemainingTime{true}, option::Stream{std::cerr});
    bar_->set_progress(0);
  }

  ~Progress() {
    if (bar_ && !bar_->is_completed()) std::cerr << '\n';
  }

  void show(int64_t done) {
    constexpr double kSecondsBetweenLines = 10;
    if (bar_) {
      if (std::exchange(shown_, done) != done && !bar_->is_completed()) bar_->set_progress(done);
    } else if (since_line_.seconds() >= kSecondsBetweenLines && done > earlier_ &&
               done < samples_) {
      since_line_ = {};
      log_info(fmt::format("{}: {} of {}, about {:.0f} s left", activity_, done / unit_.samples,
                           count_of(samples_ / unit_.samples, unit_.name),
                           since_start_.seconds() * (samples_ - done) / (done - earlier_)));
    }
  }

 private:
  std::string activity_;
  int64_t samples_;
  int64_t earlier_;  // done before this run
  int64_t shown_ = 0;
  Unit unit_;
  Stopwatch since_start_;
  Stopwatch since_line_;
  std::optional<indicators::ProgressBar> bar_;
};

}  // namespace

ShowProgress announce_pass(const Workload& workload, int64_t samples_done) {
  const auto& [activity, batches, samples, is_tasks, layers] = workload;
  const Unit unit = unit_of(workload);
  std::string amount = count_of(samples / unit.samples, unit.name);
  if (!is_tasks) amount += (layers > 0 ? " on " : " in ") + count_of(batches, "batch", "batches");
  if (samples_done > 0) amount += fmt::format(", going on after {}", samples_done / unit.samples);
  log_info(fmt::format("{}: {}", activity, amount));
  const auto progress = std::make_shared<Progress>(activity, samples, samples_done, unit);
  return [progress](int64_t done) { progress->show(done); };
}

}  // namespace wring
