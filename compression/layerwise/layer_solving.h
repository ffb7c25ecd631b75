#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compression/step.h"
#include "quant/options.h"
#include "quant/round/reconstruction.h"

// Solves for rounded weights in one sweep over the model, in rounds. A round gathers the moments of
// a few layers, and then finds their solutions side by side on the ranks. Each layer sees the input
// that the rounds before have left it.
namespace wring {

// Some outputs of a layer, in tensors of [groups, outputs, any].
struct SolvedOutputs {
  Tensor weights;  // float32
  Tensors coded;   // the same in few bytes, as they go to other ranks and into checkpoints
};

// Threads call its functions at once.
struct LayerSolver {
  // A layer's outputs are independent, so more than this many make several tasks.
  std::function<int64_t(int64_t columns)> outputs_per_task;
  // The problem is that of the outputs from `first`, in layers[layer].
  std::function<SolvedOutputs(size_t layer, int64_t first, const Reconstruction& problem)> solve;
  // The weights again, from what is coded of any run of outputs.
  std::function<Tensor(size_t layer, const Tensors& coded)> decode;
};

struct LayerSolution {
  Tensor weight;  // in the shape and type of the layer's
  Tensors coded;  // for all outputs
  // Why the weights were simply rounded to the nearest, or "".
  std::string failure;
};

int count_rounds(size_t layers, const SolverOptions& options);

// A collective. `layers` are in execution order. In `model` their biases are corrected, and their
// weights are left for the caller to replace. A layer aims at its output in `reference`, or if that
// is null, at what its float weights make of its input.
std::vector<LayerSolution> solve_layers(Model& model, const Model* reference,
                                        const std::vector<SolvableLayer>& layers,
                                        const LayerSolver& solver, const SolverOptions& options,
                                        const StepContext& context);

}  // namespace wring
