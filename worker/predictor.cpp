#include "worker/predictor.h"

#include "core/tensor/layout.h"
#include "worker/pass/language_model.h"

namespace wring {

Predictor::Predictor(const Candidate& candidate, Device& device, WeightCopies copies)
    : candidate_(candidate), device_(device), copies_(copies), padding_(*candidate.model) {
  for_each_node(candidate.model->graph, [&](const Node& node) { has_loops_ |= node.op == "Loop"; });
  if (candidate.predictions == nullptr && candidate.engine == nullptr) executor();
}

const Executor& Predictor::executor() const {
  const std::scoped_lock lock(mutex_);
  if (executor_) return *executor_;
  return executor_.emplace(with_head_in_pieces(*candidate_.model), device_,
                           std::vector<std::string>(), copies_);
}

MarkedTensors Predictor::operator()(const Batch& batch) const {
  if (candidate_.predictions != nullptr) return candidate_.predictions->at(batch.index);
  PaddingTrace trace = padding_.trace(batch);
  MarkedTensors outputs;
  // Only the executor follows padding, and ends a loop that would not end.
  if (candidate_.engine == nullptr || !trace.inputs.empty() || trace.mask.defined() || has_loops_) {
    const std::vector<MarkedTensor> values = executor().run(batch.inputs, trace);
    for (size_t index = 0; index < values.size(); ++index) {
      outputs[candidate_.model->graph.outputs[index]] = {to_device(values[index].value, host()),
                                                         values[index].marks};
    }
  }
  return candidate_.engine != nullptr ? run_marked(*candidate_.engine, batch, outputs) : outputs;
}

MarkedTensors run_marked(const Engine& engine, const Batch& batch, const MarkedTensors& like) {
  MarkedTensors outputs;
  for (const auto& [name, value] : engine.run(batch)) {
    const bool is_alike = like.contains(name) && like.at(name).value.shape() == value.shape();
    outputs[name] = {value, is_alike ? like.at(name).marks : Tensor()};
  }
  return outputs;
}

}  // namespace wring
