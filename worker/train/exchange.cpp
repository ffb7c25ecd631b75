#include "worker/train/exchange.h"

#include <algorithm>
#include <array>

#include "core/runtime/padding/marks.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "worker/comm/team.h"
#include "worker/pass/ordered_sum.h"

namespace wring {
namespace {

constexpr std::chrono::microseconds kPauseBetweenIdleRounds{200};
constexpr int64_t kMicroBatchesOnGpu = 2;  // one computes while the other is launched

// Of the micro-batch that this thread runs.
thread_local int64_t own_number = 0;
thread_local Tensor own_marks;

std::exception_ptr attempt(const std::function<void()>& work) {
  try {
    work();
    return nullptr;
  } catch (const InputError& error) {
    return std::make_exception_ptr(BatchError(error.what()));
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

Exchange::~Exchange() {
  const std::scoped_lock lock(mutex_);
  is_closing_ = true;
  changed_.notify_all();
}

int64_t Exchange::seats() const {
  const int64_t most = std::min<int64_t>(pass_.threads, work_->own.size());
  return &pass_.device == &host() ? most : std::min(most, kMicroBatchesOnGpu);
}

bool Exchange::has_message() const {
  return now_.sent < now_.ready.size() && now_.ready[now_.sent];
}

void Exchange::hire() {
  const int64_t may_begin = std::min(work_->own.size() - now_.begun, seats() - now_.running);
  while (std::ssize(threads_) < now_.begun - now_.finished + may_begin) {
    threads_.emplace_back(&Exchange::compute, this);
  }
  changed_.notify_all();
}

void Exchange::compute() {
  const SteadyKernels steady;
  const PrecisionScope products(pass_.precision);
  const auto may_begin = [this] {
    return work_ != nullptr && !now_.is_abandoned && !now_.failure &&
           now_.begun < work_->own.size() && now_.running < seats();
  };
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return is_closing_ || may_begin(); });
    if (is_closing_) return;
    own_number = work_->own.first + now_.begun++;
    ++now_.running;
    set_cpu_threads(static_cast<int>(pass_.threads / seats()));
    lock.unlock();
    const std::exception_ptr failure = attempt([this] { work_->compute(own_number); });
    own_marks = {};
    lock.lock();
    if (!now_.failure) now_.failure = failure;
    --now_.running;
    ++now_.finished;
    changed_.notify_all();
  }
}

void Exchange::run(const Work& work) {
  std::unique_lock lock(mutex_);
  now_ = {.ready = std::vector(work.messages, work.own.size() == 0)};
  work_ = &work;
  std::exception_ptr failure;
  try {
    hire();
    lock.unlock();
    while (serve_one_round()) {
    }
  } catch (...) {
    failure = std::current_exception();
  }
  if (!lock) lock.lock();
  now_.is_abandoned = true;
  changed_.notify_all();
  changed_.wait(lock, [this] { return now_.finished == now_.begun; });
  work_ = nullptr;
  if (failure) std::rethrow_exception(failure);
}

// Returns false once the work has ended on every rank.
bool Exchange::serve_one_round() {
  std::unique_lock lock(mutex_);
  const int64_t own = work_->own.size();
  const auto computes = [&] { return now_.waiting + now_.finished < own; };
  changed_.wait(lock, [&] { return now_.failure || !computes() || has_message(); });
  if (now_.failure) std::rethrow_exception(now_.failure);
  const int64_t length = std::ssize(now_.terms);
  std::array<int64_t, 6> on_any_rank = {now_.waiting < own || now_.terms_differ,
                                        !has_message(),
                                        now_.finished < own,
                                        computes(),
                                        length,
                                        own > 0 ? -length : INT64_MIN};
  lock.unlock();

  pass_.team.max(on_any_rank);
  const auto [lacks_terms, lacks_message, unfinished, computing, most, minus_least] = on_any_rank;
  if (lacks_terms == 0 && most == -minus_least) {
    serve_sum(most);
  } else if (lacks_message == 0) {
    work_->send(now_.sent++);
  } else if (computing != 0) {
    std::this_thread::sleep_for(kPauseBetweenIdleRounds);
  } else if (unfinished != 0) {
    throw InputError(
        "the samples of a batch took different paths through the model, and only some lead back to "
        "a synchronized batch norm; set `batch_norm: frozen`");
  } else {
    return false;
  }
  return true;
}

// Every micro-batch is waiting, so none touches the terms.
void Exchange::serve_sum(int64_t length) {
  now_.terms.resize(length);
  sum_over_ranks(pass_.team, now_.terms);
  std::vector<double> sums(length);
  std::ranges::transform(now_.terms, sums.begin(), &ExactSum::value);
  const std::scoped_lock lock(mutex_);
  now_.last_sum = Tensor::of(sums);
  now_.terms.clear();
  now_.waiting = 0;
  ++now_.sums_served;
  changed_.notify_all();
}

int64_t Exchange::number() const { return own_number; }

Tensor Exchange::sum_over_batch(const Tensor& values) {
  if (work_->micro_batches == 1) return detach(values);
  const std::vector<double> terms = detach(values).to_vector<double>();
  std::unique_lock lock(mutex_);
  if (now_.waiting++ == 0) now_.terms.resize(terms.size());
  now_.terms_differ |= terms.size() != now_.terms.size();
  for (size_t at = 0; !now_.terms_differ && at < terms.size(); ++at) now_.terms[at].add(terms[at]);

  --now_.running;
  const int64_t served = now_.sums_served;
  hire();
  changed_.wait(lock, [&] {
    return now_.is_abandoned || (now_.sums_served > served && now_.running < seats());
  });
  ++now_.running;
  if (now_.is_abandoned) throw Error("another micro-batch has failed");
  const Tensor sums = now_.last_sum;
  lock.unlock();
  return to_device(sums, values.device());
}

void Exchange::begin_node(const Tensor& marks) { own_marks = marks; }

Tensor Exchange::unpadded(const Shape& shape) const {
  Tensor marks = own_marks;
  while (marks.defined() && marks.rank() < std::ssize(shape))
    marks = unsqueeze(marks, marks.rank());
  return valid_elements(fitted_marks(marks, shape));
}

void Exchange::mark_ready(size_t message) {
  const std::scoped_lock lock(mutex_);
  now_.ready[message] = true;
  changed_.notify_all();
}

}  // namespace wring
