#include "core/runtime/padding/rules.h"

#include <algorithm>

#include "core/runtime/padding/marks.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

const Tensor& representative(const Value& value) {
  return value.sequence && !value.sequence->empty() ? value.sequence->front() : value.tensor;
}

int64_t count_long_axes(const Shape& shape) {
  return std::ranges::count_if(shape, [](int64_t size) { return size > 1; });
}

Tensor mark_nothing(const MarkedStep& /*step*/) { return {}; }

Tensor mark_elementwise(const MarkedStep& step) { return join_operands(step, {}, 0); }

// The leading axes that keep their size are taken to keep their meaning. That is exact for an
// operator that keeps the shape of its first input.
Tensor mark_like_first_input(const MarkedStep& step) {
  const auto& [shape, marks, integers] = step.first();
  if (!marks.defined() || shape == step.shape) return marks;
  const int64_t kept = std::ranges::mismatch(shape, step.shape).in1 - shape.begin();
  Shape leading(marks.shape().begin(), marks.shape().begin() + kept);
  std::vector<int64_t> rest;
  for (int64_t axis = kept; axis < marks.rank(); ++axis) rest.push_back(axis);
  leading.resize(step.shape.size(), 1);
  return reshape(pooled_marks(marks, rest), leading);
}

MarkRules all_mark_rules() {
  MarkRules rules = layout_mark_rules();
  rules.merge(layer_mark_rules());
  for (const char* op : {"Add",        "And",         "BitShift", "BitwiseAnd", "BitwiseOr",
                         "BitwiseXor", "Div",         "Equal",    "Greater",    "GreaterOrEqual",
                         "Less",       "LessOrEqual", "Max",      "Mean",       "Min",
                         "Mod",        "Mul",         "Or",       "Pow",        "PRelu",
                         "Sub",        "Sum",         "Where",    "Xor"}) {
    rules[op] = mark_elementwise;
  }
  for (const char* op : {"ConstantOfShape", "EyeLike", "NonMaxSuppression", "NonZero", "Range",
                         "RoiAlign", "SequenceLength", "Shape", "Size", "Unique"}) {
    rules[op] = mark_nothing;
  }
  return rules;
}

// Convolutions and pools have their positions last.
Tensor with_loose_mask(const MarkedStep& step, const Tensor& marks) {
  const Tensor& mask = step.trace.mask;
  if (!marks.defined() || has_masked(marks) || step.rank() == 0 || step.shape[0] != mask.dim(0)) {
    return marks;
  }
  const std::vector<int64_t> axes = axes_that_fit(mask.shape(), step.shape);
  if (axes.empty()) return marks;
  const bool is_spatial = step.node.op.starts_with("Conv") || step.node.op.ends_with("Pool");
  return least_marks(marks, placed_marks(mask, is_spatial ? axes.back() : axes[0], step.rank()));
}

}  // namespace

void MarkedStep::expect_features(const Tensor& marks, int64_t axis) const {
  if (marks.defined() && marks.dim(axis) > 1) ++trace.doubts;
}

Tensor join_operands(const MarkedStep& step, Tensor marks, size_t first) {
  const std::span operands = std::span(step.inputs).subspan(std::min(first, step.inputs.size()));
  for (const MarkedInput& input : operands) {
    if (!input.marks.defined()) continue;
    const int64_t larger = std::max(marks.defined() ? marks.size() : 0, input.marks.size());
    marks = least_marks(marks, input.marks);
    if (marks.size() > larger) ++step.trace.doubts;  // they are padded along different axes
  }
  marks = fitted_marks(marks, step.shape);
  // A vector of constants, such as a bias, runs along features.
  for (const MarkedInput& input : operands) {
    if (input.marks.defined() || input.integers.defined() || count_long_axes(input.shape) != 1 ||
        input.shape.size() > step.shape.size()) {
      continue;
    }
    step.expect_features(marks, std::ranges::max_element(input.shape) - input.shape.end());
  }
  return marks;
}

std::vector<MarkedInput> note_inputs(const Values& inputs) {
  std::vector<MarkedInput> noted;
  noted.reserve(inputs.size());
  for (const Value& input : inputs) {
    const Tensor& value = representative(input);
    const bool is_integer = value.defined() && !is_floating(value.dtype());
    noted.push_back({value.shape(), input.marks, is_integer ? value : Tensor()});
  }
  return noted;
}

void mark_outputs(const Node& node, int64_t opset, const std::vector<MarkedInput>& inputs,
                  Values& outputs, PaddingTrace& trace) {
  static const MarkRules kRules = all_mark_rules();
  const auto found = kRules.find(node.op);
  const MarkRule rule = found == kRules.end() ? mark_like_first_input : found->second;
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Tensor& value = representative(outputs[index]);
    if (!value.defined() || value.size() == 0) continue;
    const MarkedStep step{node, opset, inputs, index, value.shape(), trace};
    const Tensor marks = fitted_marks(rule(step), step.shape);
    outputs[index].marks = trace.is_loose ? with_loose_mask(step, marks) : marks;
  }
}

}  // namespace wring
