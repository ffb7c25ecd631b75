#include "worker/pass/hand.h"

#include <chrono>

namespace wring {

std::optional<int64_t> Hand::take() {
  std::unique_lock lock(mutex_);
  wakes_threads_.wait(lock, [this] { return is_closed_ || !waiting_.empty(); });
  if (is_closed_) return std::nullopt;
  const int64_t batch = waiting_.front();
  waiting_.pop_front();
  taken_.insert(batch);
  return batch;
}

void Hand::play(int64_t batch, int64_t samples, const std::function<void()>& work) {
  std::unique_lock lock(mutex_);
  wakes_threads_.wait(lock, [this] { return is_closed_ || !is_held_; });
  if (is_closed_) return;
  ++playing_;
  lock.unlock();
  work();
  lock.lock();
  --playing_;
  taken_.erase(batch);
  tally_ = {tally_.held - 1, tally_.finished + 1, tally_.samples + samples};
  if (is_held_ || tally_.held < awaited_) wakes_team_.notify_one();
}

void Hand::fail(const std::exception_ptr& failure) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = failure;
  is_closed_ = true;
  wakes_threads_.notify_all();
  wakes_team_.notify_one();
}

void Hand::add(std::span<const int64_t> batches) {
  if (batches.empty()) return;
  const std::scoped_lock lock(mutex_);
  waiting_.insert(waiting_.end(), batches.begin(), batches.end());
  tally_.held += std::ssize(batches);
  wakes_threads_.notify_all();
}

Hand::Tally Hand::wait(int64_t batches, double seconds) {
  std::unique_lock lock(mutex_);
  awaited_ = batches;
  wakes_team_.wait_for(lock, std::chrono::duration<double>(seconds),
                       [&] { return failure_ || tally_.held < batches; });
  if (failure_) std::rethrow_exception(failure_);
  return tally_;
}

void Hand::hold() {
  std::unique_lock lock(mutex_);
  is_held_ = true;
  wakes_team_.wait(lock, [this] { return failure_ || playing_ == 0; });
  if (failure_) std::rethrow_exception(failure_);
}

void Hand::release() {
  const std::scoped_lock lock(mutex_);
  is_held_ = false;
  wakes_threads_.notify_all();
}

std::pair<std::vector<int64_t>, int64_t> Hand::unfinished() {
  const std::scoped_lock lock(mutex_);
  std::vector<int64_t> batches(taken_.begin(), taken_.end());
  batches.insert(batches.end(), waiting_.begin(), waiting_.end());
  return {std::move(batches), tally_.samples};
}

void Hand::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  wakes_threads_.notify_all();
}

}  // namespace wring
