#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/graph/graph.h"
#include "core/runtime/padding.h"

namespace wring {

// Throws one InputError that lists every operator and attribute that wring cannot run.
void require_supported(const Model& model);

// One line for each such kind of node, with the nodes' names; empty if the model can run.
std::vector<std::string> unsupported_nodes(const Model& model);

// Receives an observed tensor, by its position in the executor's list, as soon as it exists: once
// for each time that it is computed, so never in a branch not taken, and once an iteration in a
// loop. It must not keep the tensor, whose buffer is reused.
using Observer = std::function<void(size_t observed, const Tensor& value)>;
using MarkedObserver = std::function<void(size_t observed, const MarkedTensor& tensor)>;

// How long the dequantized, widened and packed copies of a matrix last. No result depends on it.
enum class WeightCopies : uint8_t {
  kKept,    // the quickest over many batches
  kPerUse,  // only while the layer runs, so that memory follows the widest layer
};

// A model made ready to run on one device: constants folded and placed, operators fused, buffers
// freed at their last use. It holds no reference to the model. Threads may run it at once.
class Executor {
 public:
  // `observed` names inputs and computed tensors, in any sub-graph; nothing is fused across them.
  // Throws as require_supported does, and for constants past the limit in limits.h.
  Executor(const Model& model, Device& device, const std::vector<std::string>& observed = {},
           WeightCopies copies = WeightCopies::kKept);
  ~Executor();
  Executor(Executor&&) noexcept;

  // The model's outputs, in its order, on the device or the host, in any strides. Throws InputError
  // for a missing or unknown input, or one of the wrong type or shape, and past a limit in
  // limits.h.
  Tensors run(const NamedTensors& inputs, const Observer& observer = {}) const;
  // The same, following the padding of the inputs to every tensor.
  std::vector<MarkedTensor> run(const NamedTensors& inputs, PaddingTrace& trace,
                                const MarkedObserver& observer = {}) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace wring
