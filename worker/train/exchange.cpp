#include "worker/train/exchange.h"

#include <array>
#include <chrono>
#include <utility>

#include "core/runtime/padding/marks.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

constexpr std::chrono::microseconds kPauseBetweenIdleRounds{200};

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

Exchange::Exchange(Team& team, int threads)
    : team_(team), thread_([this, threads] { compute(threads); }) {}

Exchange::~Exchange() {
  const std::scoped_lock lock(mutex_);
  closing_ = true;
  changed_.notify_all();
}

void Exchange::compute(int threads) {
  set_cpu_threads(threads);
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return work_ != nullptr || closing_; });
    if (work_ == nullptr) return;
    lock.unlock();
    const std::exception_ptr failure = attempt(*work_);
    lock.lock();
    failure_ = failure;
    work_ = nullptr;
    changed_.notify_all();
  }
}

void Exchange::run(const std::function<void()>& work) {
  {
    const std::scoped_lock lock(mutex_);
    work_ = &work;
    changed_.notify_all();
  }
  try {
    while (serve_one_round()) {
    }
  } catch (...) {
    std::unique_lock lock(mutex_);
    abandoned_ = true;
    changed_.notify_all();
    changed_.wait(lock, [this] { return work_ == nullptr; });
    throw;
  }
}

// Returns false once the work has ended on every rank.
bool Exchange::serve_one_round() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return work_ == nullptr || !urgent_.empty() || !started_.empty(); });
  if (failure_) std::rethrow_exception(failure_);
  const bool is_waiting = awaited_ != nullptr && !awaited_->empty();
  const int64_t size = urgent_.empty() ? 0 : urgent_.front().values->size();
  std::array<int64_t, 6> on_any_rank = {urgent_.empty(),
                                        started_.empty(),
                                        work_ != nullptr,
                                        work_ != nullptr && !is_waiting,
                                        size,
                                        -size};
  lock.unlock();
  team_.max(on_any_rank);

  const auto [lacks_urgent, lacks_started, unfinished, computing, most, minus_least] = on_any_rank;
  if (lacks_urgent == 0 && most == -minus_least) {
    serve(urgent_);
  } else if (lacks_started == 0) {
    serve(started_);
  } else if (computing != 0) {
    std::this_thread::sleep_for(kPauseBetweenIdleRounds);
  } else if (unfinished != 0) {
    throw InputError(
        "the ranks' samples took different paths through the model, and only some lead back to a "
        "synchronized batch norm; set `batch_norm: frozen`");
  }
  return unfinished != 0;
}

void Exchange::serve(Requests& requests) {
  std::unique_lock lock(mutex_);
  const Request request = requests.front();
  lock.unlock();
  team_.reduce_as_agreed(*request.values, request.reduction);
  lock.lock();
  requests.pop_front();
  changed_.notify_all();
}

void Exchange::post(Requests& requests, Request request) {
  const std::scoped_lock lock(mutex_);
  requests.push_back(request);
  changed_.notify_all();
}

void Exchange::wait_for(const Requests& requests) {
  std::unique_lock lock(mutex_);
  awaited_ = &requests;
  changed_.wait(lock, [&] { return requests.empty() || abandoned_; });
  awaited_ = nullptr;
  if (abandoned_) throw Error("another rank has failed");
}

Tensor Exchange::reduce(const Tensor& values, Reduction reduction) {
  if (team_.size() == 1) return detach(values);
  Tensor message = Tensor::empty(values.shape(), values.dtype(), values.device());
  assign(message, detach(values));
  post(urgent_, {&message, reduction});
  wait_for(urgent_);
  return message;
}

Tensor Exchange::sum(Tensor values) {
  return with_gradient(reduce(values, Reduction::kSum), {values}, [this](const Tensor& gradient) {
    return Tensors{reduce(gradient, Reduction::kSum)};
  });
}

Tensor Exchange::max(Tensor values) { return reduce(values, Reduction::kMax); }

Tensor Exchange::unpadded(const Shape& shape) const {
  Tensor marks = marks_;
  while (marks.defined() && marks.rank() < std::ssize(shape))
    marks = unsqueeze(marks, marks.rank());
  return valid_elements(fitted_marks(marks, shape));
}

void Exchange::start_sum(Tensor& values) {
  if (team_.size() > 1) post(started_, {&values, Reduction::kSum});
}

void Exchange::finish_sums() { wait_for(started_); }

}  // namespace wring
