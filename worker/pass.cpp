#include "worker/pass.h"

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <future>
#include <mutex>
#include <numeric>
#include <thread>

#include "core/tensor/device.h"
#include "worker/schedule.h"
#include "worker/team.h"

namespace wring {
namespace {

constexpr std::chrono::milliseconds kReportInterval{100};
// One thread uploads or scores its batch while the GPU computes the other's. More take only memory.
constexpr int kGpuSeats = 2;

// Numbered places, for which threads wait.
class Seats {
 public:
  explicit Seats(int count) : free_(count) { std::iota(free_.begin(), free_.end(), 0); }

  void use(const std::function<void(int seat)>& work) {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [this] { return !free_.empty() || failure_; });
    if (failure_) std::rethrow_exception(failure_);
    const int seat = free_.back();
    free_.pop_back();
    lock.unlock();
    try {
      work(seat);
    } catch (...) {
      lock.lock();
      failure_ = std::current_exception();
      freed_.notify_all();
      throw;
    }
    lock.lock();
    free_.push_back(seat);
    freed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  std::vector<int> free_;
  std::exception_ptr failure_;  // once set, nobody is seated
};

// Hands a rank's batches to its threads. Each reads its own, unless one is read ahead for them.
class BatchReader {
 public:
  using Read = std::function<Batch(int64_t number)>;

  BatchReader(Read read, BatchSource& source, bool read_ahead)
      : read_(std::move(read)), source_(source), read_ahead_(read_ahead) {}

  std::optional<Batch> next() {
    if (!read_ahead_) return read();
    const std::scoped_lock lock(mutex_);
    std::optional<Batch> batch = ahead_.valid() ? ahead_.get() : read();
    if (batch) ahead_ = std::async(std::launch::async, [this] { return read(); });
    return batch;
  }

 private:
  std::optional<Batch> read() {
    const std::optional<int64_t> number = source_.next();
    if (!number) return std::nullopt;
    return read_(*number);
  }

  Read read_;
  BatchSource& source_;
  bool read_ahead_;
  std::mutex mutex_;
  std::future<std::optional<Batch>> ahead_;
};

// Threads that process batches until there are no more, one of them fails, or this is destroyed.
class ComputeThreads {
 public:
  using Process = std::function<void(int, const Batch&)>;

  ComputeThreads(int count, BatchReader& reader, const Process& process) : running_(count) {
    threads_.reserve(count);
    for (int thread = 0; thread < count; ++thread) {
      threads_.emplace_back([this, thread, &reader, &process] {
        const std::exception_ptr failure = work(thread, reader, process);
        const std::scoped_lock lock(mutex_);
        if (failure && !failure_) failure_ = failure;
        if (failure) stopping_ = true;
        --running_;
        changed_.notify_one();
      });
    }
  }
  ~ComputeThreads() { stopping_ = true; }

  // Whether all have finished within `patience`. Throws what the first to fail threw.
  bool wait(std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, patience, [this] { return running_ == 0 || failure_; });
    if (failure_) std::rethrow_exception(failure_);
    return running_ == 0;
  }

  int64_t samples_done() const { return samples_done_; }

 private:
  std::exception_ptr work(int thread, BatchReader& reader, const Process& process) {
    try {
      set_cpu_threads(1);
      while (!stopping_) {
        const std::optional<Batch> batch = reader.next();
        if (!batch) break;
        process(thread, *batch);
        samples_done_ += batch->samples;
      }
      return nullptr;
    } catch (const InputError& error) {
      return std::make_exception_ptr(BatchError(error.what()));
    } catch (...) {
      return std::current_exception();
    }
  }

  std::atomic<bool> stopping_ = false;
  std::atomic<int64_t> samples_done_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  int running_;
  std::exception_ptr failure_;
  std::vector<std::jthread> threads_;  // last, so that they are joined first
};

// An operator's error names its node, but not the samples that caused it.
void process_or_locate(const ComputeThreads::Process& process, const Dataset& data, int thread,
                       const Batch& batch) {
  try {
    process(thread, batch);
  } catch (const BatchError&) {
    throw;
  } catch (const InputError& error) {
    throw BatchError(
        "{}: the model fails on the batch of {} that starts here: {}; correct or remove the sample",
        data.locate_label(batch.first_sample), batch.samples, error.what());
  }
}

void run_dealt(const Pass& pass, BatchSource& source, BatchReader& reader,
               const ComputeThreads::Process& process) {
  // With a GPU every thread still reads and decodes batches, but they take turns to run them.
  Seats seats(std::min(pass.threads, kGpuSeats));
  const ComputeThreads::Process seated = [&](int thread, const Batch& batch) {
    const auto run_as = [&](int number) { process(number, batch); };
    &pass.device == &host() ? run_as(thread) : seats.use(run_as);
  };
  ComputeThreads compute(pass.threads, reader, seated);

  // A rank that has finished goes straight into the next round, and sleeps there. The last one to
  // finish therefore ends the pass at once.
  for (int64_t ranks_finished = 0; ranks_finished < pass.team.size();) {
    const bool finished = compute.wait(kReportInterval);
    std::array<int64_t, 2> totals = {compute.samples_done(), finished ? 1 : 0};
    pass.team.sum(totals);
    source.show_progress(totals[0]);
    ranks_finished = totals[1];
  }
}

}  // namespace

void Pass::run(const std::string& activity, const Dataset& data,
               const std::function<void(int, const Batch&)>& process) const {
  const std::unique_ptr<BatchSource> source =
      scheduler.deal(activity, data.batch_count(), data.sample_count());
  BatchReader reader([&](int64_t number) { return data.read(number); }, *source, threads == 1);
  run_dealt(*this, *source, reader, [&](int thread, const Batch& batch) {
    process_or_locate(process, data, thread, batch);
  });
}

void Pass::run_tasks(const std::string& activity, int64_t count,
                     const std::function<void(int64_t)>& process) const {
  const std::unique_ptr<BatchSource> source = scheduler.deal_tasks(activity, count);
  BatchReader reader([](int64_t task) { return Batch{.index = task, .samples = 1}; }, *source,
                     /*read_ahead=*/false);
  run_dealt(*this, *source, reader, [&](int, const Batch& task) { process(task.index); });
}

}  // namespace wring
