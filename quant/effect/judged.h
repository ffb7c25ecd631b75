#pragma once

#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace wring {

// A tensor of the main graph whose noise stands for the harm done to the model. It is floating,
// unless a sub-graph keeps the floats that it was made from.
struct JudgedTensor {
  std::string name;
  // It is rounded to whole numbers that decide a shape, as a voice's durations do. Its error counts
  // against the step between those, and not against its own size.
  bool decides_shape = false;
};

// The outputs that depend on a layer. One that is whole numbers, or boxes that were chosen, gives
// way to the floats that it was made from; one that joins unlike things, to its parts.
std::vector<JudgedTensor> find_judged_tensors(const Model& model);

// Whether the node keeps some of a detector's boxes, whose number and order may then change.
bool chooses_boxes(const Graph& graph, const Node& node);

// What computes those tensors, as its outputs. Where a quantizer has taken the place of one, the
// output is the quantizer's.
Model giving(Model model, const std::vector<JudgedTensor>& tensors);

}  // namespace wring
