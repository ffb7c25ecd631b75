// Marks through the operators that combine elements: products, windows and reductions.
#include <algorithm>

#include "core/graph/layer.h"
#include "core/runtime/operators/attention.h"
#include "core/runtime/operators/einsum.h"
#include "core/runtime/operators/window.h"
#include "core/runtime/padding/marks.h"
#include "core/runtime/padding/resampling.h"
#include "core/runtime/padding/rules.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// The place of a product's second operand: a quantized one has each grid after its operand.
size_t second_operand(const Node& node) { return node.op.starts_with("QLinear") ? 3 : 1; }

// The marks of `operand` once its `axis` is summed against `other`.
Tensor contracted(const MarkedStep& step, const Tensor& operand, int64_t axis,
                  const Tensor& other) {
  if (!other.defined()) step.expect_features(operand, axis);
  return pooled_marks(operand, {axis});
}

// A square weight that runs along the positions, as in gMLP, gives a result for each of them.
Tensor multiplied(const MarkedStep& step, const Tensor& operand, int64_t axis,
                  const Tensor& other) {
  const Tensor summed = contracted(step, operand, axis, other);
  const bool keeps_positions = !other.defined() && operand.defined() && operand.rank() > 2 &&
                               operand.rank() == step.rank() &&
                               operand.dim(axis) == step.shape.end()[axis];
  return keeps_positions ? operand : summed;
}

Tensor mark_product(const MarkedStep& step) {
  const size_t second = second_operand(step.node);
  const bool left_is_vector = step.first().shape.size() == 1;
  const bool right_is_vector = step.inputs[second].shape.size() == 1;
  Tensor left = step.first().marks;
  Tensor right = step.inputs[second].marks;
  if (left.defined() && left_is_vector) left = unsqueeze(left, 0);
  if (right.defined() && right_is_vector) right = unsqueeze(right, 1);
  if (left.defined() && transposes_operand(step.node, 0)) left = swap_axes(left, 0, 1);
  if (right.defined() && transposes_operand(step.node, 1)) right = swap_axes(right, 0, 1);
  Tensor marks = least_marks(multiplied(step, left, -1, right), multiplied(step, right, -2, left));
  if (marks.defined() && left_is_vector) marks = squeeze(marks, -2);
  if (marks.defined() && right_is_vector) marks = squeeze(marks, -1);
  return join_operands(step, marks, second + 1);
}

Tensor mark_einsum(const MarkedStep& step) {
  std::vector<int64_t> ranks;
  ranks.reserve(step.inputs.size());
  for (const MarkedInput& input : step.inputs) ranks.push_back(std::ssize(input.shape));
  NodeReader reader(step.node, step.opset);
  const auto [operands, result] = einsum_labels(reader, ranks);
  const bool has_weight = std::ranges::any_of(
      step.inputs, [](const MarkedInput& input) { return !input.marks.defined(); });
  Tensor whole;
  for (size_t index = 0; index < operands.size(); ++index) {
    Tensor marks = step.inputs[index].marks;
    if (!marks.defined()) continue;
    std::vector<int64_t> labels = operands[index];
    for (int64_t axis = marks.rank() - 1; axis >= 0; --axis) {
      if (std::ranges::count(result, labels[axis]) == 1 &&
          std::ranges::count(labels, labels[axis]) == 1) {
        continue;
      }
      if (has_weight) step.expect_features(marks, axis);
      marks = squeeze(pooled_marks(marks, {axis}), axis);
      labels.erase(labels.begin() + axis);
    }
    std::vector<int64_t> order;
    for (const int64_t label : result) {
      order.push_back(std::ranges::find(labels, label) - labels.begin());
      if (order.back() < marks.rank()) continue;
      labels.push_back(label);
      marks = unsqueeze(marks, marks.rank());
    }
    whole = least_marks(whole, permute(marks, order));
  }
  return whole;
}

Tensor slid(const MarkedStep& step, Tensor marks, const Shape& kernel) {
  NodeReader reader(step.node, step.opset);
  const WindowAttributes attributes(reader);
  const Window window = attributes.explicit_window(kernel.size());
  for (int64_t axis = 0; axis < std::ssize(kernel); ++axis) {
    const int64_t stride = window.strides[axis];
    int64_t growth = window.pads_before[axis] + window.pads_after[axis] -
                     (kernel[axis] - 1) * window.dilations[axis];
    if (step.node.integer("ceil_mode", 0) != 0) growth = std::min<int64_t>(growth + stride - 1, 0);
    marks = strided_marks(marks, axis + 2, step.shape[axis + 2], stride,
                          attributes.pads_to_same_size() ? 0 : growth);
  }
  return marks;
}

Tensor mark_conv(const MarkedStep& step) {
  const size_t weight = second_operand(step.node);
  const Tensor marks = contracted(step, step.first().marks, 1, {});
  const Shape kernel = spatial_sizes(step.inputs[weight].shape);
  // The bias is passed over, since it does not broadcast as a fused residual does.
  const bool has_bias = step.inputs.size() > 2 && step.inputs[2].shape.size() == 1;
  const size_t residual = step.node.op != "Conv" ? step.inputs.size() : has_bias ? 3 : 2;
  return join_operands(step, slid(step, marks, kernel), residual);
}

Tensor mark_pool(const MarkedStep& step) {
  return slid(step, step.first().marks, step.node.integers("kernel_shape"));
}

Tensor scaled_to_output(const MarkedStep& step, Tensor marks) {
  for (int64_t axis = 0; axis < step.rank(); ++axis) {
    marks = scaled_marks(marks, axis, step.shape[axis]);
  }
  return marks;
}

Tensor mark_resize(const MarkedStep& step) { return scaled_to_output(step, step.first().marks); }

Tensor mark_conv_transpose(const MarkedStep& step) {
  return scaled_to_output(step, contracted(step, step.first().marks, 1, {}));
}

// From [batch, samples, 1 or 2] to [batch, frames, bins, 2].
Tensor mark_stft(const MarkedStep& step) {
  if (!step.first().marks.defined()) return {};
  const bool has_length = step.inputs.size() > 3 && step.inputs[3].integers.defined();
  const int64_t frame =
      has_length ? step.inputs[3].integers.item<int64_t>() : element_count(step.inputs[2].shape);
  return unsqueeze(strided_marks(pooled_marks(step.first().marks, {2}), 1, step.shape[1],
                                 step.inputs[1].integers.item<int64_t>(), 1 - frame),
                   3);
}

Tensor mark_recurrent(const MarkedStep& step) {
  Tensor marks = contracted(step, step.first().marks, 2, {});
  if (!marks.defined()) return {};
  const int64_t time = step.node.integer("layout", 0);
  if (step.output == 0) return unsqueeze(marks, time + 1);  // the directions
  return pooled_marks(marks, {time});
}

// Of keys or values, by head or not, as [rows, 1, positions, 1].
Tensor marks_by_position(const MarkedInput& input) {
  const Shape shape{input.shape.front(), 1, input.shape.end()[-2], 1};
  if (!input.marks.defined()) return full(shape, kRealMark, DType::kFloat32);
  const Tensor by_head = input.marks.rank() == 3 ? unsqueeze(input.marks, 1) : input.marks;
  return broadcast_to(pooled_marks(by_head, {1, 3}), shape);
}

Tensor mark_attention(const MarkedStep& step) {
  if (step.output == 0) return contracted(step, step.first().marks, 2, {});
  // Output 1 has the keys, and output 2 the values.
  const size_t past = attention::kPastKey + step.output - 1;
  const Tensor own = marks_by_position(step.inputs[step.output]);
  const bool has_past =
      !step.node.input(past).empty() && element_count(step.inputs[past].shape) > 0;
  return compacted_marks(has_past ? concatenate({marks_by_position(step.inputs[past]), own}, 2)
                                  : own);
}

template <int64_t channel_axis>
Tensor mark_normalization(const MarkedStep& step) {
  if (step.output > 0 || step.rank() < 2) return {};
  step.expect_features(step.first().marks, channel_axis);
  return step.first().marks;
}

Tensor reduced(const MarkedStep& step, const std::vector<int64_t>& axes) {
  Tensor marks = pooled_marks(step.first().marks, axes);
  if (!marks.defined() || marks.rank() == step.rank()) return marks;
  Shape shape = marks.shape();
  for (const int64_t axis : axes) shape[normalize_axis(axis, marks.rank())] = -1;
  std::erase(shape, -1);
  return reshape(marks, shape);
}

Tensor mark_reduction(const MarkedStep& step) {
  const Tensor& marks = step.first().marks;
  const bool is_given = step.inputs.size() > 1 && step.inputs[1].integers.defined();
  const std::vector<int64_t> axes =
      is_given ? step.inputs[1].integers.to_vector<int64_t>() : step.node.integers("axes");
  if (!axes.empty()) return reduced(step, axes);
  return marks;  // all axes or none, which the output's shape tells apart
}

template <int64_t default_axis>
Tensor mark_choice(const MarkedStep& step) {
  return reduced(step, {step.node.integer("axis", default_axis)});
}

}  // namespace

MarkRules layer_mark_rules() {
  MarkRules rules = {
      {attention::kOp, mark_attention},
      {"ArgMax", mark_choice<0>},
      {"ArgMin", mark_choice<0>},
      {"ConvTranspose", mark_conv_transpose},
      {"Einsum", mark_einsum},
      {"Resize", mark_resize},
      {"STFT", mark_stft},
      {"TopK", mark_choice<-1>},
  };
  const auto add = [&](MarkRule rule, std::initializer_list<const char*> ops) {
    for (const char* op : ops) rules[op] = rule;
  };
  add(mark_product, {"Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"});
  add(mark_conv, {"Conv", "ConvInteger", "DeformConv", "QLinearConv"});
  add(mark_pool, {"AveragePool", "LpPool", "MaxPool"});
  add(mark_recurrent, {"DynamicQuantizeLSTM", "GRU", "LSTM", "RNN"});
  add(mark_normalization<1>, {"BatchNormalization", "GroupNormalization", "InstanceNormalization"});
  add(mark_normalization<-1>, {"LayerNormalization", "RMSNormalization"});
  add(mark_reduction, {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax",
                       "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"});
  return rules;
}

}  // namespace wring
