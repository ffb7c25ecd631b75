#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/runtime/value.h"

// How each operator carries marks from its inputs to its outputs. They are computed as the model
// runs, since the graph's types lose the shapes that a transformer computes.
namespace wring {

// What a rule knows of an input. It is noted before the kernel runs, which may move from it.
struct MarkedInput {
  Shape shape;  // of a sequence, its first item's
  Tensor marks;
  Tensor integers;  // the value, unless it is a float: axes, indices and such
};

std::vector<MarkedInput> note_inputs(const Values& inputs);

// One output of a step that has just run. A fused step has the node of its main operator, and any
// further operands after that node's own.
struct MarkedStep {
  const Node& node;
  int64_t opset;
  const std::vector<MarkedInput>& inputs;
  size_t output;
  const Shape& shape;  // of that output, which is not empty
  PaddingTrace& trace;

  const MarkedInput& first() const { return inputs.front(); }
  int64_t rank() const { return std::ssize(shape); }
  // Notes a doubt if `marks` change along `axis`, which holds features.
  void expect_features(const Tensor& marks, int64_t axis) const;
};

// The result is fitted to the output's shape afterwards.
using MarkRule = Tensor (*)(const MarkedStep& step);
using MarkRules = std::map<std::string, MarkRule>;

MarkRules layout_mark_rules();
MarkRules layer_mark_rules();

// `marks`, joined element by element with those of the inputs from `first` on.
Tensor join_operands(const MarkedStep& step, Tensor marks, size_t first);

// Gives `outputs` their marks. Those of a node with sub-graphs have them already.
void mark_outputs(const Node& node, int64_t opset, const std::vector<MarkedInput>& inputs,
                  Values& outputs, PaddingTrace& trace);

}  // namespace wring
