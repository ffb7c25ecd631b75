#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/runtime/operator.h"

namespace wring {

// What a node may ask of the training step that it runs in. A batch is cut into micro-batches, each
// of which goes through the model on a thread of its own, on any rank.
class MicroBatch {
 public:
  virtual ~MicroBatch() = default;

  // Among those of its batch.
  virtual int64_t number() const = 0;
  // Of float64 vectors, over the batch's micro-batches, which must all make the same calls in the
  // same order. It has no gradient, and no order changes it.
  virtual Tensor sum_over_batch(const Tensor& values) = 0;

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

  // In place of the node's kernel. Threads call it at once. Inside If, Loop or Scan, micro-batches
  // differ in how often this is called, so there it may sum nothing.
  virtual Tensors forward(Tensors& inputs, MicroBatch& batch) = 0;

  // After each optimizer step, on every rank: what forward() has seen on this one, as a float64
  // vector of a fixed length, or undefined; and then the greatest of each element over the ranks.
  virtual Tensor take_sightings() { return {}; }
  virtual void end_step(const Tensor& /*sightings*/) {}

  // What it carries from one step to the next, for a checkpoint. It is the same on every rank.
  virtual Tensors state() const { return {}; }
  virtual void restore(const Tensors& /*state*/) {}

  // Writes its state into the model's constants, which already hold the trained parameters, so that
  // the node's ordinary kernel goes on from here.
  virtual void store(Model& model) const = 0;
};

using TrainingNodes = std::map<std::string, std::shared_ptr<TrainingNode>>;  // by node name

}  // namespace wring
