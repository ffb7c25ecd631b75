#pragma once

#include <string>
#include <vector>

#include "core/runtime/preparation.h"
#include "core/runtime/value.h"

namespace wring {

// One graph as a list of kernels that read and write numbered slots. Threads may run it at once.
struct Plan {
  static constexpr int kNoSlot = -1;

  // A slot, a constant, or neither for an absent input.
  struct Operand {
    int slot = kNoSlot;
    bool is_last_use = false;  // the value is moved out, so that a kernel may work in place
    Tensor constant;
    Device* borrower = nullptr;  // if set, the kernel gets borrowed(constant), placed on it
  };

  struct Result {
    int slot = kNoSlot;            // none if nothing reads it
    std::vector<size_t> observed;  // its positions in the executor's list
    bool is_weight = false;        // it is frozen, as it would be if it had been folded
  };

  struct Step {
    std::string description;  // for errors: "node 'a' (Conv)"
    ValueKernel kernel;
    std::vector<Operand> inputs;
    std::vector<Result> outputs;
    // The node whose rule carries padding through the step; absent if the kernel does that itself.
    std::optional<Node> marked_as;
  };

  // Moves from `values`, which has one entry for each of `arguments`.
  Values run(Values& values, RunContext& context) const;

  std::vector<Result> arguments;
  std::vector<Step> steps;
  std::vector<Operand> outputs;
  int slot_count = 0;
  int64_t opset = 0;
};

// Kernels to run in place of some nodes' own, by node name. Such a node is neither folded nor
// fused.
using NodeKernels = std::map<std::string, ValueKernel>;

// Prunes a copy of the model, folds its constants and plans it. Throws as Executor does. The limit
// on those goes by `weight_bytes`.
Plan prepare_plan(const Model& model, Device& device, const std::vector<std::string>& observed,
                  int64_t weight_bytes, const NodeKernels& replaced = {},
                  WeightCopies copies = WeightCopies::kKept);

// Plans the main graph of a model that is pruned and has only supported nodes. With
// `late_weights`, from evaluate_all_but_weights, it keeps no copies of weights.
Plan make_plan(const Model& model, Device& device, const std::vector<std::string>& observed,
               const NodeKernels& replaced, const std::optional<NameSet>& late_weights);

// The input `name` of a run, as a plan takes it.
Value argument(const std::string& name, const Tensor& value, Device& device,
               const PaddingTrace& trace);

// `x` on `device`, unless it is a few integers: shapes and indices are read by the host.
Tensor place(const Tensor& x, Device& device);

}  // namespace wring
