// Worker's ordered map over independent tasks, and what is built on it.
#include <mutex>

#include "core/base/arithmetic.h"
#include "core/runtime/operator.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "worker/comm/communicator.h"
#include "worker/comm/team.h"
#include "worker/pass/language_model.h"
#include "worker/pass/resumable.h"
#include "worker/pass/weight_copies.h"
#include "worker/predictor.h"
#include "worker/worker.h"

namespace wring {
namespace {

std::vector<Tensors> run_each(const Pass& pass, const std::string& activity, int64_t count,
                              const Worker::Task& task) {
  using Finished = std::map<int64_t, Tensors>;
  std::vector<Tensors> results(count);
  std::mutex mutex;
  Finished own;
  const auto take_own = [&] {
    const std::scoped_lock lock(mutex);
    return std::exchange(own, {});
  };
  const PassTotal total = total_in(results, [&] {
    for (const std::string& message : pass.team.all_gather(encode(take_own()))) {
      for (auto& [number, result] : decoded<Finished>(message)) results[number] = std::move(result);
    }
  });

  const int64_t tasks_each = divide_up(count, pass.team.size());
  pass.run_tasks(activity, count, total, [&](int64_t number) {
    Team nobody_else(make_single_process_communicator());
    Worker alone(nobody_else, pass.device, static_cast<int>(pass.threads / tasks_each));
    Tensors result = task(number, alone);
    for (Tensor& x : result) {
      if (x.defined()) x = row_major(to_device(x, host()));
    }
    const std::scoped_lock lock(mutex);
    own[number] = std::move(result);
  });
  return results;
}

}  // namespace

std::vector<Tensors> Worker::map(const std::string& activity, int64_t count, const Task& task) {
  std::vector<Tensors> results;
  if (count == 0) return results;
  team_.guard([&] {
    results = recall(journal_, fmt::format("{}, {} tasks", activity, count),
                     [&] { return run_each(pass(), activity, count, task); });
  });
  return results;
}

std::optional<Predictions> Worker::predict(const Candidate& candidate, const Dataset& data,
                                           int64_t most_bytes) {
  const Model& model = *candidate.model;
  if (is_language_model(model)) return std::nullopt;
  const Predictor predictor(candidate, device_, choose_copies(model, data));
  const size_t count = model.graph.outputs.size();
  // The outputs, and then for a batch with padding, the marks of each.
  const auto run = [&](int64_t index) {
    const MarkedTensors outputs = predictor(data.read(index));
    Tensors tensors;
    for (const std::string& name : model.graph.outputs) tensors.push_back(outputs.at(name).value);
    const auto has_marks = [](const auto& output) { return output.second.marks.defined(); };
    if (std::ranges::none_of(outputs, has_marks)) return tensors;
    for (const std::string& name : model.graph.outputs) {
      const auto& [value, marks] = outputs.at(name);
      tensors.push_back(marks.defined() ? marks
                                        : full(Shape(value.rank(), 1), kRealMark, DType::kFloat32));
    }
    return tensors;
  };
  // The first batch shows whether all would fit.
  const Tensors first = map("predicting", 1, [&](int64_t, Worker&) { return run(0); }).front();
  int64_t bytes = 0;
  for (const Tensor& output : first) bytes += output.byte_count();
  if (bytes * data.batch_count() > most_bytes) return std::nullopt;

  std::vector<Tensors> batches =
      map("predicting", data.batch_count() - 1, [&](int64_t n, Worker&) { return run(n + 1); });
  batches.insert(batches.begin(), first);
  Predictions predictions;
  for (const Tensors& outputs : batches) {
    MarkedTensors& named = predictions.emplace_back();
    for (size_t index = 0; index < count; ++index) {
      named[model.graph.outputs[index]] = {outputs[index], optional_input(outputs, count + index)};
    }
  }
  return predictions;
}

}  // namespace wring
