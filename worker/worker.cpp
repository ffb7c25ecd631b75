#include "worker/worker.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "core/base/log.h"
#include "core/base/text.h"
#include "core/runtime/executor.h"
#include "core/stats/tensor_sum.h"
#include "worker/communicator.h"
#include "worker/padding.h"
#include "worker/pass.h"
#include "worker/team.h"

namespace wring {
namespace {

// One request for each tensor, which asks all that was asked of it.
std::vector<StatsRequest> combine_requests(const std::vector<StatsRequest>& requests) {
  std::map<std::string, size_t> places;
  std::vector<StatsRequest> combined;
  for (const StatsRequest& request : requests) {
    const auto [place, is_new] = places.try_emplace(request.tensor, combined.size());
    if (is_new) combined.push_back(request);
    StatsRequest& whole = combined[place->second];
    whole.histogram |= request.histogram;
    whole.sample_extremes |= request.sample_extremes;
    whole.channel_spread |= request.channel_spread;
    if (!whole.channel_axis) whole.channel_axis = request.channel_axis;
    if (request.channel_axis && request.channel_axis != whole.channel_axis) {
      throw Error("tensor '{}': channel means were asked for along two axes", request.tensor);
    }
  }
  return combined;
}

// This rank's statistics, in the order of `requests`.
std::vector<TensorStats> collect_own_share(const Pass& pass, const Model& model,
                                           const Dataset& data,
                                           const std::vector<StatsRequest>& requests) {
  std::vector<std::string> tensors;
  std::vector<AxisHints> hints;
  for (const StatsRequest& request : requests) {
    tensors.push_back(request.tensor);
    hints.push_back(axis_hints(model, request.tensor));
  }
  const Executor executor(model, pass.device, tensors);

  // By thread, then by request. A thread that gets no batch makes none.
  std::vector<std::vector<StatsCollector>> collectors(pass.threads);
  pass.run("calibrating", data, [&](int thread, const Batch& batch) {
    std::vector<StatsCollector>& own = collectors[thread];
    while (own.size() < requests.size()) own.emplace_back(requests[own.size()], pass.device);
    const Padding padding(batch);
    executor.run(batch.inputs, [&](size_t observed, const Tensor& value) {
      const Tensor valid = padding.valid(value.shape(), hints[observed]);
      if (valid.defined()) {
        own[observed].add(value, batch.rows, valid);
      } else {
        own[observed].add(value, batch.rows);
      }
    });
  });

  std::vector<TensorStats> records(requests.size());
  for (std::vector<StatsCollector>& own : collectors) {
    for (size_t index = 0; index < own.size(); ++index) records[index].merge(own[index].finish());
    own.clear();
  }
  return records;
}

void warn_of_non_finite(const std::vector<StatsRequest>& requests,
                        const std::vector<TensorStats>& records) {
  std::vector<std::string> tensors;
  for (size_t index = 0; index < requests.size(); ++index) {
    const Histogram& histogram = records[index].histogram;
    if (histogram.nans + histogram.infinities == 0) continue;
    tensors.push_back(fmt::format("'{}' ({} NaN, {} infinite)", requests[index].tensor,
                                  histogram.nans, histogram.infinities));
  }
  if (tensors.empty()) return;
  constexpr size_t kMostShown = 8;
  log_warning("values that are not finite were left out of the range of " +
              join(tensors, kMostShown));
  if (tensors.size() > kMostShown) log_debug("all of those: " + join(tensors, tensors.size()));
}

IntegerAllReduce in_bulk(Team& team) {
  return {.sum = [&](std::span<int64_t> values) { team.reduce_in_bulk(values, Reduction::kSum); },
          .max = [&](std::span<int64_t> values) { team.reduce_in_bulk(values, Reduction::kMax); }};
}

}  // namespace

std::vector<InputSpec> input_specs(const Model& model) {
  std::vector<InputSpec> specs;
  specs.reserve(model.graph.inputs.size());
  for (const std::string& name : model.graph.inputs) {
    specs.push_back({name, model.types.at(name).dtype, known_shape(model, name)});
  }
  return specs;
}

Worker::Worker(Team& team, Scheduler& scheduler, Device& device, int threads)
    : team_(team), scheduler_(scheduler), device_(device), threads_(std::max(threads, 1)) {}

Pass Worker::pass() const { return {team_, scheduler_, device_, threads_}; }

std::map<std::string, TensorStats> Worker::collect(const Model& model, const Dataset& data,
                                                   const std::vector<StatsRequest>& requests) {
  const std::vector<StatsRequest> combined = combine_requests(requests);
  std::vector<TensorStats> records;
  team_.guard([&] {
    records = collect_own_share(pass(), model, data, combined);
    merge_across_ranks(records, in_bulk(team_));
  });
  warn_of_non_finite(combined, records);

  std::map<std::string, TensorStats> by_tensor;
  for (size_t index = 0; index < combined.size(); ++index) {
    by_tensor.emplace(combined[index].tensor, std::move(records[index]));
  }
  return by_tensor;
}

Tensors Worker::sum(const std::string& activity, const Dataset& data,
                    const std::vector<Shape>& shapes, DType dtype,
                    const std::function<void(const Batch&, const AddTerm&)>& process) {
  Tensors totals;
  team_.guard([&] {
    std::vector<TensorSum> sums(shapes.begin(), shapes.end());
    std::vector<std::mutex> mutexes(sums.size());
    const AddTerm add = [&](size_t total, const Tensor& term) {
      const std::scoped_lock lock(mutexes.at(total));
      sums[total].add(term);
    };
    pass().run(activity, data, [&](int, const Batch& batch) { process(batch, add); });
    merge_across_ranks(sums, in_bulk(team_));
    for (TensorSum& sum : sums) totals.push_back(std::exchange(sum, TensorSum({0})).value(dtype));
  });
  return totals;
}

}  // namespace wring
