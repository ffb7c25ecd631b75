#include "worker/pass/pass.h"

#include <algorithm>
#include <condition_variable>
#include <future>
#include <mutex>
#include <numeric>
#include <thread>

#include "core/base/encoding.h"
#include "core/base/stopwatch.h"
#include "core/tensor/device.h"
#include "worker/comm/team.h"
#include "worker/pass/dealing.h"
#include "worker/pass/hand.h"
#include "worker/pass/journal.h"
#include "worker/pass/seating.h"

namespace wring {
namespace {

using Process = std::function<void(int thread, const Batch&)>;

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

// Threads that read and process a hand's batches, until one fails or this is destroyed.
class ComputeThreads {
 public:
  ComputeThreads(const Pass& pass, Hand& hand, bool reads_ahead, const ReadBatch& read,
                 const Process& process)
      : hand_(hand), read_(read), process_(process) {
    // With a GPU every thread still reads and decodes batches, but they take turns to run them.
    if (&pass.device != &host()) seats_.emplace(std::min(pass.threads, kGpuSeats));
    threads_.reserve(pass.threads);
    for (int thread = 0; thread < pass.threads; ++thread) {
      threads_.emplace_back(&ComputeThreads::work, this, thread, reads_ahead);
    }
  }
  ~ComputeThreads() { hand_.close(); }

 private:
  using Dealt = std::optional<std::pair<int64_t, Batch>>;

  Dealt read_next() {
    const std::optional<int64_t> number = hand_.take();
    return number ? Dealt({*number, read_(*number)}) : std::nullopt;
  }

  void work(int thread, bool reads_ahead) {
    // It outlives the handlers, since it may wait for a batch until the hand is closed.
    std::future<Dealt> ahead;
    try {
      set_cpu_threads(1);
      while (const Dealt dealt = ahead.valid() ? ahead.get() : read_next()) {
        if (reads_ahead) ahead = std::async(std::launch::async, [this] { return read_next(); });
        const auto run_as = [&](int number) {
          hand_.play(dealt->first, dealt->second.samples, [&] { process_(number, dealt->second); });
        };
        seats_ ? seats_->use(run_as) : run_as(thread);
      }
    } catch (const InputError& error) {
      hand_.fail(std::make_exception_ptr(BatchError(error.what())));
    } catch (...) {
      hand_.fail(std::current_exception());
    }
  }

  Hand& hand_;
  const ReadBatch& read_;
  const Process& process_;
  std::optional<Seats> seats_;
  std::vector<std::jthread> threads_;  // last, so that they are joined first
};

// An operator's error names its node, but not the samples that caused it.
void process_or_locate(const Process& process, const Dataset& data, int thread,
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

enum class Dealing : uint8_t { kByPace, kByNumber };

// The team's thread, in a pass: in each round the ranks report, and then deal or checkpoint.
class Rounds {
 public:
  // With no `total`, it stays out of the journal.
  Rounds(const Pass& pass, Workload workload, const PassTotal* total,
         Dealing dealing = Dealing::kByPace)
      : pass_(pass),
        workload_(std::move(workload)),
        total_(total),
        dealing_(dealing),
        backlog_{.end = workload_.batches} {
    if (total == nullptr) return;
    scope_.emplace(pass.journal,
                   fmt::format("{}, {} batches", workload_.activity, workload_.batches),
                   [this] { return encode(unfinished_, backlog_.next, samples_, total_->save()); });
    if (const std::optional<JournalEntry> earlier = scope_->take_earlier()) {
      std::string state;
      decode(earlier->state, backlog_.leftovers, backlog_.next, earlier_samples_, state);
      total->restore(state);
    }
  }

  void run(const ReadBatch& read, const Process& process) {
    {
      WorkTrace::Span span(pass_.team.trace(),
                           workload_.is_tasks ? WorkTrace::Kind::kTasks : WorkTrace::Kind::kBatches,
                           workload_.batches, workload_.activity);
      play(read, [&](int thread, const Batch& batch) {
        span.time(batch.index, [&] { process(thread, batch); });
      });
    }
    if (total_ != nullptr) total_->gather(true);
  }

 private:
  void play(const ReadBatch& read, const Process& process) {
    const ShowProgress show =
        pass_.announce ? pass_.announce(workload_, earlier_samples_) : [](int64_t) {};
    const ComputeThreads compute(pass_, hand_, pass_.threads == 1 && !workload_.is_tasks, read,
                                 process);
    // An idle rank goes straight into the next round, and sleeps there. The last one to finish
    // therefore ends the pass at once.
    for (double patience = 0;;) {
      auto [standing, need] =
          report(hand_.wait(backlog_.count() > 0 ? pass_.threads : 1, patience));
      show(samples_);
      if (standing.undealt == 0 && std::ranges::none_of(standing.ranks, &RankLoad::held)) break;
      if (total_ != nullptr && need != CheckpointNeed::kNone) checkpoint(need);
      if (total_ == nullptr && need == CheckpointNeed::kInterrupted) pass_.journal.save(need);
      const int rank = pass_.team.rank();
      hand_.add(dealing_ == Dealing::kByPace ? deal_to(rank, count_deal(standing), backlog_)
                                             : deal_by_number(rank, standing.ranks, backlog_));
      standing.undealt = backlog_.count();
      patience = seconds_to_next_round(standing);
    }
  }

  std::pair<Standing, CheckpointNeed> report(const Hand::Tally& own) {
    enum Word : uint8_t { kSamples, kMicroseconds, kDue, kInterrupted, kFirstLoad };
    constexpr size_t kLoadWords = 3;
    const Team& team = pass_.team;
    const CheckpointNeed need = pass_.journal.need();
    std::vector<int64_t> words(kFirstLoad + kLoadWords * team.size());
    words[kSamples] = own.samples;
    words[kMicroseconds] = static_cast<int64_t>(clock_.seconds() * 1e6);
    words[kDue] = need == CheckpointNeed::kDue ? 1 : 0;
    words[kInterrupted] = need == CheckpointNeed::kInterrupted ? 1 : 0;
    std::ranges::copy(std::array<int64_t, kLoadWords>{pass_.threads, own.held, own.finished},
                      &words[kFirstLoad + kLoadWords * team.rank()]);
    pass_.team.sum(words);

    samples_ = earlier_samples_ + words[kSamples];
    Standing standing{.undealt = backlog_.count(),
                      .seconds = 1e-6 * static_cast<double>(words[kMicroseconds]) / team.size(),
                      .is_tasks = workload_.is_tasks};
    for (size_t at = kFirstLoad; at < words.size(); at += kLoadWords) {
      standing.ranks.push_back({words[at], words[at + 1], words[at + 2]});
    }
    if (words[kInterrupted] > 0) return {standing, CheckpointNeed::kInterrupted};
    return {standing, words[kDue] > 0 ? CheckpointNeed::kDue : CheckpointNeed::kNone};
  }

  void checkpoint(CheckpointNeed need) {
    if (!workload_.is_tasks) hand_.hold();
    const auto [batches, samples] = hand_.unfinished();
    unfinished_ = backlog_.leftovers;
    samples_ = earlier_samples_;
    for (const std::string& bytes : pass_.team.all_gather(encode(batches, samples))) {
      const auto [held, done] = decoded<std::pair<std::vector<int64_t>, int64_t>>(bytes);
      unfinished_.insert(unfinished_.end(), held.begin(), held.end());
      samples_ += done;
    }
    std::ranges::sort(unfinished_, std::greater());
    total_->gather(false);
    pass_.journal.save(need);
    hand_.release();
  }

  const Pass& pass_;
  Workload workload_;
  const PassTotal* total_;
  Dealing dealing_;
  Backlog backlog_;
  Hand hand_;
  Stopwatch clock_;
  int64_t earlier_samples_ = 0;      // of the checkpoint that the pass goes on from
  int64_t samples_ = 0;              // finished, with those
  std::vector<int64_t> unfinished_;  // at the last checkpoint, as Backlog::leftovers
  std::optional<Journal::Scope> scope_;
};

}  // namespace

void Pass::checkpoint_if_needed() const {
  if (!journal.is_active()) return;
  auto need = static_cast<int64_t>(journal.need());
  team.max({&need, 1});
  if (need != 0) journal.save(static_cast<CheckpointNeed>(need));
}

void Pass::run_own_tasks(const std::string& activity, int64_t count,
                         const std::function<void(int64_t)>& process) const {
  WorkTrace::Span span(team.trace(), WorkTrace::Kind::kDealtTasks, count, activity);
  side_by_side(threads, count, [&](int64_t task) { span.time(task, [&] { process(task); }); });
}

void Pass::run(const std::string& activity, const Dataset& data, const PassTotal& total,
               const std::function<void(int, const Batch&)>& process) const {
  Rounds(*this, {activity, data.batch_count(), data.sample_count()}, &total)
      .run(
          [&](int64_t number) { return data.read(number); },
          [&](int thread, const Batch& batch) { process_or_locate(process, data, thread, batch); });
}

void Pass::run_held(const std::string& activity, const Dataset& data, const ReadBatch& read,
                    const PassTotal* total,
                    const std::function<void(const Batch&)>& process) const {
  const Process on_any_thread = [&](int /*thread*/, const Batch& batch) { process(batch); };
  Rounds(*this, {activity, data.batch_count(), data.sample_count()}, total, Dealing::kByNumber)
      .run(read, [&](int thread, const Batch& batch) {
        process_or_locate(on_any_thread, data, thread, batch);
      });
}

void Pass::run_tasks(const std::string& activity, int64_t count, const PassTotal& total,
                     const std::function<void(int64_t)>& process) const {
  Rounds(*this, {activity, count, count, /*is_tasks=*/true}, &total)
      .run([](int64_t task) { return Batch{.index = task, .samples = 1}; },
           [&](int, const Batch& task) { process(task.index); });
}

}  // namespace wring
