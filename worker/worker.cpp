#include "worker/worker.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "core/base/log.h"
#include "core/base/text.h"
#include "core/runtime/executor.h"
#include "core/stats/tensor_sum.h"
#include "worker/comm/communicator.h"
#include "worker/comm/team.h"
#include "worker/pass/padding.h"
#include "worker/pass/resumable.h"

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

IntegerAllReduce in_bulk(Team& team) {
  return {.sum = [&](std::span<int64_t> values) { team.reduce_in_bulk(values, Reduction::kSum); },
          .max = [&](std::span<int64_t> values) { team.reduce_in_bulk(values, Reduction::kMax); }};
}

// For a total that is merged in place: between checkpoints, rank 0 alone carries it on.
template <typename Value>
PassTotal carried_by_one(const Team& team, Value& value, const std::function<void()>& merge,
                         const std::function<void()>& clear) {
  return {.gather =
              [&team, merge, clear](bool is_last) {
                merge();
                if (!is_last && !team.is_coordinator()) clear();
              },
          .save = [&value] { return encode(value); },
          .restore =
              [&team, &value](std::string_view state) {
                if (team.is_coordinator()) decode(state, value);
              }};
}

// In the order of `requests`.
std::vector<TensorStats> collect_records(const Pass& pass, const Model& model, const Dataset& data,
                                         const std::vector<StatsRequest>& requests) {
  std::vector<std::string> tensors;
  tensors.reserve(requests.size());
  for (const StatsRequest& request : requests) tensors.push_back(request.tensor);
  const PaddingFinder padding(model);
  const Executor executor(model, pass.device, tensors);

  // By thread, then by request. A thread that gets no batch makes none.
  std::vector<std::vector<StatsCollector>> collectors(pass.threads);
  std::vector<TensorStats> records(requests.size());
  const auto merge = [&] {
    for (std::vector<StatsCollector>& own : collectors) {
      for (size_t index = 0; index < own.size(); ++index) records[index].merge(own[index].finish());
      own.clear();
    }
    merge_across_ranks(records, in_bulk(pass.team));
  };
  const PassTotal total =
      carried_by_one(pass.team, records, merge, [&] { records.assign(requests.size(), {}); });
  pass.run("calibrating", data, total, [&](int thread, const Batch& batch) {
    std::vector<StatsCollector>& own = collectors[thread];
    while (own.size() < requests.size()) own.emplace_back(requests[own.size()], pass.device);
    PaddingTrace trace = padding.trace(batch);
    executor.run(batch.inputs, trace, [&](size_t observed, const MarkedTensor& x) {
      if (const Tensor valid = valid_elements(x.marks); valid.defined()) {
        own[observed].add(x.value, batch.rows, valid);
      } else {
        own[observed].add(x.value, batch.rows);
      }
    });
  });
  return records;
}

Tensors add_up(const Pass& pass, const std::string& activity, const Dataset& data,
               const std::vector<Shape>& shapes, DType dtype,
               const std::function<void(const Batch&, const Worker::AddTerm&)>& process,
               const ReadBatch& held) {
  std::vector<TensorSum> sums(shapes.begin(), shapes.end());
  std::vector<std::mutex> mutexes(sums.size());
  const Worker::AddTerm add = [&](size_t total, const Tensor& term) {
    const std::scoped_lock lock(mutexes.at(total));
    sums[total].add(term);
  };
  const PassTotal total = carried_by_one(
      pass.team, sums, [&] { merge_across_ranks(sums, in_bulk(pass.team)); },
      [&] {
        std::ranges::transform(shapes, sums.begin(),
                               [](const Shape& shape) { return TensorSum(shape); });
      });
  if (held) {
    pass.run_held(activity, data, held, &total, [&](const Batch& batch) { process(batch, add); });
  } else {
    pass.run(activity, data, total, [&](int, const Batch& batch) { process(batch, add); });
  }
  Tensors totals;
  for (TensorSum& sum : sums) totals.push_back(std::exchange(sum, TensorSum()).value(dtype));
  return totals;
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

}  // namespace

std::vector<InputSpec> input_specs(const Model& model) {
  std::vector<InputSpec> specs;
  specs.reserve(model.graph.inputs.size());
  for (const std::string& name : model.graph.inputs) {
    specs.push_back({name, model.types.at(name).dtype, known_shape(model, name)});
  }
  return specs;
}

Worker::Worker(Team& team, Device& device, int threads, AnnouncePass announce)
    : team_(team),
      device_(device),
      threads_(std::max(threads, 1)),
      announce_(std::move(announce)) {}

Pass Worker::pass() { return {team_, journal_, announce_, device_, threads_, precision_}; }

AnnouncePass Worker::exchange_announcer(AnnouncePass announce) {
  return std::exchange(announce_, std::move(announce));
}

std::map<std::string, TensorStats> Worker::collect(const Model& model, const Dataset& data,
                                                   const std::vector<StatsRequest>& requests) {
  const std::vector<StatsRequest> combined = combine_requests(requests);
  std::vector<TensorStats> records;
  team_.guard([&] {
    records = recall(journal_, fmt::format("statistics of {} tensors", combined.size()),
                     [&] { return collect_records(pass(), model, data, combined); });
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
                    const std::function<void(const Batch&, const AddTerm&)>& process,
                    const ReadBatch& held) {
  Tensors totals;
  team_.guard([&] {
    totals = recall(journal_, fmt::format("{}, sums of {}", activity, shapes),
                    [&] { return add_up(pass(), activity, data, shapes, dtype, process, held); });
  });
  return totals;
}

void Worker::visit(const std::string& activity, const Dataset& data, const ReadBatch& held,
                   const std::function<void(const Batch&)>& process) {
  team_.guard([&] { pass().run_held(activity, data, held, nullptr, process); });
}

}  // namespace wring
