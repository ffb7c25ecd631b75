#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/runtime/operator.h"

namespace wring {

// Reductions over the ranks, from inside a training step. Every rank makes the same calls in the
// same order, also one that has no samples in this step.
class StepReducer {
 public:
  virtual ~StepReducer() = default;

  // Element by element. The gradient of a sum is the sum of the ranks' gradients; a maximum has
  // none.
  virtual Tensor sum(Tensor values) = 0;
  virtual Tensor max(Tensor values) = 0;

  // How many samples this rank has in the pass. With none it runs a stand-in sample, whose values
  // must enter no reduction.
  virtual int64_t local_samples() const = 0;

  // The executor calls this before each TrainingNode, with the marks of its first input.
  virtual void begin_node(const Tensor& marks) = 0;
  // For that input, or a `shape` with some of its axes pooled: bool, false at padding, which
  // broadcasts to `shape`. Undefined if it has no padding.
  virtual Tensor unpadded(const Shape& shape) const = 0;
};

// A node that behaves differently in training and keeps state from step to step, such as a batch
// norm or a quantizer. It is neither folded nor fused.
class TrainingNode {
 public:
  virtual ~TrainingNode() = default;

  // In place of the node's kernel. Inside If, Loop or Scan, ranks differ in how often this is
  // called, so there it may not use `ranks`, and must leave its reductions to end_step().
  virtual Tensors forward(Tensors& inputs, StepReducer& ranks) = 0;

  // On every rank, after each optimizer step.
  virtual void end_step(StepReducer& /*ranks*/) {}

  // What it carries from one step to the next, for a checkpoint. It is the same on every rank.
  virtual Tensors state() const { return {}; }
  virtual void restore(const Tensors& /*state*/) {}

  // Writes its state into the model's constants, which already hold the trained parameters, so that
  // the node's ordinary kernel goes on from here.
  virtual void store(Model& model) const = 0;
};

using TrainingNodes = std::map<std::string, std::shared_ptr<TrainingNode>>;  // by node name

}  // namespace wring
