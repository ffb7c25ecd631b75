#include "compression/shared_statistics.h"

#include <fmt/ranges.h>

#include "core/base/digest.h"
#include "core/base/stopwatch.h"
#include "core/tensor/layout.h"
#include "worker/pass/resumable.h"
#include "worker/worker.h"

namespace wring {
namespace {

struct ValueText {
  std::string operator()(const Tensor& tensor) const {
    const Tensor dense = row_major(to_device(tensor, host()));
    const std::string_view bytes(static_cast<const char*>(dense.address()), dense.byte_count());
    return fmt::format("{}{}{}", name_of(dense.dtype()), dense.shape(), digest_of(bytes));
  }
  std::string operator()(const auto& value) const { return fmt::format("{}", value); }
};

// Which tensors are observed counts too: nothing is fused across them, and fusing changes rounding.
size_t fingerprint(const Model& model, const std::vector<StatsRequest>& requests) {
  std::string text = std::to_string(model.opset);
  for_each_graph(model.graph, [&](const Graph& graph) {
    text += fmt::format("\n{}{}{}{}", graph.role, graph.inputs, graph.outputs, graph.nodes.size());
    for (const auto& [name, value] : graph.constants) {
      text += fmt::format("{:?}{}", name, ValueText()(value));
    }
    for (const Node& node : graph.nodes) {
      text += fmt::format("\n{}{}{}", node.op, node.inputs, node.outputs);
      for (const auto& [name, value] : node.attributes) {
        text += fmt::format("{:?}{}", name, std::visit(ValueText(), value));
      }
    }
  });
  for (const StatsRequest& request : requests) {
    text += fmt::format("\n{:?}{}{}{}", request.tensor, request.histogram, request.channel_spread,
                        request.channel_axis.value_or(INT64_MAX));
  }
  return digest_of(text);
}

}  // namespace

StatsByTensor SharedStatistics::collect(Worker& worker, const Model& model, const Dataset& data,
                                        std::vector<StatsRequest> requests) {
  const Stopwatch clock;
  const size_t key = fingerprint(model, requests);
  // The one figure that some calibrators need and others do not.
  for (StatsRequest& request : requests) request.sample_extremes = true;
  // A resumed job has none of the passes, but must find the same entries in its journal.
  StatsByTensor stats = recall(worker.journal(), "shared statistics", [&] {
    return by_fingerprint_.contains(key) ? by_fingerprint_.at(key)
                                         : worker.collect(model, data, requests);
  });
  by_fingerprint_.try_emplace(key, stats);
  seconds_ += clock.seconds();
  return stats;
}

Tensors SharedStatistics::measure(Worker& worker, const Model& model, const std::string& request,
                                  const std::function<Tensors()>& work) {
  const Stopwatch clock;
  const std::pair key(fingerprint(model, {}), request);
  Tensors found = recall(worker.journal(), "a shared measurement", [&] {
    return measurements_.contains(key) ? measurements_.at(key) : work();
  });
  measurements_.try_emplace(key, found);
  seconds_ += clock.seconds();
  return found;
}

}  // namespace wring
