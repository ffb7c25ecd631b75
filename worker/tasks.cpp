// Worker's ordered map over independent tasks, and what is built on it.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>

#include "core/runtime/executor.h"
#include "core/tensor/layout.h"
#include "worker/communicator.h"
#include "worker/pass.h"
#include "worker/schedule.h"
#include "worker/team.h"
#include "worker/worker.h"

namespace wring {
namespace {

// Gives everything to one rank, and shows no progress.
class AllInOrder : public Scheduler {
 public:
  std::unique_ptr<BatchSource> deal(const std::string& activity, int64_t batches,
                                    int64_t /*samples*/) override {
    return deal_tasks(activity, batches);
  }
  std::unique_ptr<BatchSource> deal_tasks(const std::string& /*activity*/, int64_t tasks) override {
    return std::make_unique<Source>(tasks);
  }

 private:
  class Source : public BatchSource {
   public:
    explicit Source(int64_t end) : end_(end) {}
    std::optional<int64_t> next() override {
      const int64_t number = next_++;
      return number < end_ ? std::optional(number) : std::nullopt;
    }
    void show_progress(int64_t /*samples_done*/) override {}

   private:
    std::atomic<int64_t> next_ = 0;
    int64_t end_;
  };
};

void put_integer(std::string& bytes, int64_t value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

int64_t take_integer(std::string_view& bytes) {
  int64_t value = 0;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

int64_t byte_count(const Tensor& x) { return x.size() * static_cast<int64_t>(size_of(x.dtype())); }

constexpr int64_t kUndefinedRank = -1;

void put_tensor(std::string& bytes, const Tensor& x) {
  put_integer(bytes, x.defined() ? x.rank() : kUndefinedRank);
  if (!x.defined()) return;
  for (const int64_t size : x.shape()) put_integer(bytes, size);
  put_integer(bytes, static_cast<int64_t>(x.dtype()));
  const Tensor dense = row_major(to_device(x, host()));
  bytes.append(static_cast<const char*>(dense.address()), byte_count(dense));
}

Tensor take_tensor(std::string_view& bytes) {
  const int64_t rank = take_integer(bytes);
  if (rank == kUndefinedRank) return {};
  Shape shape(rank);
  for (int64_t& size : shape) size = take_integer(bytes);
  const auto dtype = static_cast<DType>(take_integer(bytes));
  Tensor x = Tensor::copy_of(bytes.data(), shape, dtype);
  bytes.remove_prefix(byte_count(x));
  return x;
}

}  // namespace

std::vector<Tensors> Worker::map(const std::string& activity, int64_t count, const Task& task) {
  std::vector<Tensors> results(count);
  if (count == 0) return results;
  const int64_t own_tasks = (count + team_.size() - 1) / team_.size();
  const auto threads_each = static_cast<int>(threads_ / own_tasks);
  team_.guard([&] {
    std::mutex mutex;
    std::string own;
    pass().run_tasks(activity, count, [&](int64_t number) {
      Team nobody_else(make_single_process_communicator());
      AllInOrder scheduler;
      Worker alone(nobody_else, scheduler, device_, threads_each);
      const Tensors result = task(number, alone);
      const std::scoped_lock lock(mutex);
      put_integer(own, number);
      put_integer(own, std::ssize(result));
      for (const Tensor& x : result) put_tensor(own, x);
    });
    for (const std::string& message : team_.all_gather(own)) {
      for (std::string_view bytes = message; !bytes.empty();) {
        Tensors& result = results.at(take_integer(bytes));
        result.resize(take_integer(bytes));
        for (Tensor& x : result) x = take_tensor(bytes);
      }
    }
  });
  return results;
}

std::optional<Predictions> Worker::predict(const Model& model, const Dataset& data,
                                           int64_t most_bytes) {
  const Executor executor(model, device_);
  // The first batch shows whether all would fit.
  const Tensors first = map("predicting", 1, [&](int64_t, Worker&) {
                          return executor.run(data.read(0).inputs);
                        }).front();
  int64_t bytes = 0;
  for (const Tensor& output : first) bytes += byte_count(output);
  if (bytes * data.batch_count() > most_bytes) return std::nullopt;

  std::vector<Tensors> batches = map("predicting", data.batch_count() - 1, [&](int64_t n, Worker&) {
    return executor.run(data.read(n + 1).inputs);
  });
  batches.insert(batches.begin(), first);
  Predictions predictions;
  for (const Tensors& outputs : batches) {
    NamedTensors& named = predictions.emplace_back();
    for (size_t index = 0; index < outputs.size(); ++index) {
      named.emplace(model.graph.outputs[index], outputs[index]);
    }
  }
  return predictions;
}

}  // namespace wring
