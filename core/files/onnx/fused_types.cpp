#include "core/files/onnx/fused_types.h"

#include <onnx/defs/shape_inference.h>

#include <algorithm>
#include <map>
#include <vector>

#include "core/files/fused_domain.h"

namespace wring {
namespace {

using Axis = onnx::TensorShapeProto::Dimension;
using Axes = std::vector<Axis>;
using onnx::InferenceContext;

// Empty if the rank is unknown.
Axes input_axes(const InferenceContext& context, size_t input) {
  if (!onnx::hasInputShape(context, input)) return {};
  const auto& axes = onnx::getInputShape(context, input).dim();
  return {axes.begin(), axes.end()};
}

// Unknown unless the input has that rank.
Axis input_axis_at(const InferenceContext& context, size_t input, size_t rank, size_t axis) {
  const Axes axes = input_axes(context, input);
  return axes.size() == rank ? axes[axis] : Axis();
}

Axis fixed_axis(int64_t size) {
  Axis axis;
  axis.set_dim_value(size);
  return axis;
}

// It takes the element type of input `like`. No axes leave the rank unknown.
void set_output(InferenceContext& context, size_t output, size_t like, const Axes& axes) {
  if (output >= context.getNumOutputs()) return;
  onnx::propagateElemTypeFromInputToOutput(context, like, output);
  for (const Axis& axis : axes) *onnx::getOutputShape(context, output)->add_dim() = axis;
}

void infer_like_input(InferenceContext& context) {
  set_output(context, 0, 0, input_axes(context, 0));
}

void infer_skip_norm(InferenceContext& context) {
  for (const size_t output : {0, 3}) set_output(context, output, 0, input_axes(context, 0));
}

void infer_embedding_norm(InferenceContext& context) {
  const Axis rows = input_axis_at(context, 0, 2, 0);
  const Axes axes{rows, input_axis_at(context, 0, 2, 1), input_axis_at(context, 2, 2, 1)};
  for (const size_t output : {0, 2}) set_output(context, output, 2, axes);
  set_output(context, 1, 0, {rows});
}

void set_attended(InferenceContext& context, const Axis& width) {
  set_output(context, 0, 0,
             {input_axis_at(context, 0, 3, 0), input_axis_at(context, 0, 3, 1), width});
}

void infer_attention(InferenceContext& context) {
  const onnx::AttributeProto* sizes = context.getAttribute("qkv_hidden_sizes");
  const bool has_sizes = sizes != nullptr && sizes->ints_size() == 3;
  set_attended(context, has_sizes ? fixed_axis(sizes->ints(2))
                                  : onnx::operator/(input_axis_at(context, 1, 2, 1), 3));
  set_output(context, 1, 0, Axes(5));
}

void infer_multi_head_attention(InferenceContext& context) {
  set_attended(context, input_axes(context, 2).size() == 4
                            ? onnx::operator*(input_axis_at(context, 2, 4, 1),
                                              input_axis_at(context, 2, 4, 3))
                            : input_axis_at(context, 2, 3, 2));
  for (const size_t output : {1, 2}) set_output(context, output, 0, Axes(4));
}

void infer_grouped_attention(InferenceContext& context) {
  const int64_t heads = onnx::getAttribute(context, "num_heads", int64_t{1});
  const int64_t all = heads + 2 * onnx::getAttribute(context, "kv_num_heads", int64_t{0});
  Axis width = input_axis_at(context, 0, 3, 2);
  if (!context.hasInput(1) && all > 0) width = onnx::operator*(onnx::operator/(width, all), heads);
  set_attended(context, width);
  for (const size_t output : {1, 2}) set_output(context, output, 0, Axes(4));
}

void infer_gathered_blocks(InferenceContext& context) {
  Axes axes = input_axes(context, 1);
  const Axis stored = input_axis_at(context, 0, 2, 1);
  const onnx::TypeProto* table = context.getInputType(0);
  const bool is_packed = table && table->tensor_type().elem_type() == onnx::TensorProto::UINT8;
  const int64_t bits = std::max<int64_t>(onnx::getAttribute(context, "bits", int64_t{4}), 1);
  if (!axes.empty()) axes.push_back(is_packed ? onnx::operator*(stored, 8 / bits) : stored);
  set_output(context, 0, 2, axes);
}

void infer_nvfp4_codes(InferenceContext& context) {
  onnx::updateOutputElemType(context, 0, onnx::TensorProto::FLOAT4E2M1);
  onnx::updateOutputElemType(context, 1, onnx::TensorProto::FLOAT8E4M3FN);
  if (onnx::hasInputShape(context, 0)) onnx::propagateShapeFromInputToOutput(context, 0, 0);
}

Axes operand_axes(InferenceContext& context, size_t input, const std::string& letter) {
  Axes axes = input_axes(context, input);
  if (axes.size() < 2) return {};
  if (onnx::getAttribute(context, "transBatch" + letter, 0) != 0) {
    std::rotate(axes.begin(), axes.begin() + 1, axes.end() - 1);
  }
  if (onnx::getAttribute(context, "trans" + letter, 0) != 0) std::swap(axes.end()[-2], axes.back());
  return axes;
}

// Of input 0 and input `second`.
Axes product_axes(InferenceContext& context, size_t second) {
  const Axes left = operand_axes(context, 0, "A");
  const Axes right = operand_axes(context, second, "B");
  if (left.empty() || right.empty()) return {};
  const auto batch_of = [](const Axes& operand) {
    onnx::TensorShapeProto shape;
    shape.mutable_dim()->Add(operand.begin(), operand.end() - 2);
    return shape;
  };
  onnx::TensorShapeProto batch;
  onnx::bidirectionalBroadcastShapeInference(batch_of(left), batch_of(right), batch);
  Axes axes(batch.dim().begin(), batch.dim().end());
  axes.insert(axes.end(), {left.end()[-2], right.back()});
  return axes;
}

template <size_t like>
void infer_fused_matmul(InferenceContext& context) {
  set_output(context, 0, like, product_axes(context, 1));
}

// The result has the type of its zero point or, with none, of the scales.
void infer_integer_gemm(InferenceContext& context) {
  set_output(context, 0, context.hasInput(8) ? 8 : 1, product_axes(context, 3));
}

void infer_packed_matmul(InferenceContext& context) {
  Axes axes = input_axes(context, 0);
  if (!axes.empty()) axes.back() = fixed_axis(onnx::getAttribute(context, "N", int64_t{0}));
  set_output(context, 0, 2, axes);
}

void infer_on_two_codes(InferenceContext& context) {
  set_output(context, 0, 0, {});
  if (!onnx::hasInputShape(context, 0) || !onnx::hasInputShape(context, 3)) return;
  onnx::bidirectionalBroadcastShapeInference(onnx::getInputShape(context, 0),
                                             onnx::getInputShape(context, 3),
                                             *onnx::getOutputShape(context, 0));
}

// The parts are every third input from the third on.
void infer_concat_of_codes(InferenceContext& context) {
  Axes axes = input_axes(context, 2);
  int64_t axis = onnx::getAttribute(context, "axis", int64_t{0});
  if (axis < 0) axis += std::ssize(axes);
  if (axis < 0 || axis >= std::ssize(axes)) axes.clear();
  for (size_t input = 5; input < context.getNumInputs() && !axes.empty(); input += 3) {
    const Axis part = input_axis_at(context, input, axes.size(), axis);
    const bool is_known = part.has_dim_value() && axes[axis].has_dim_value();
    axes[axis] = is_known ? fixed_axis(axes[axis].dim_value() + part.dim_value()) : Axis();
  }
  set_output(context, 0, 2, axes);
}

void infer_scaler(InferenceContext& context) {
  onnx::updateOutputElemType(context, 0, onnx::TensorProto::FLOAT);
  if (onnx::hasInputShape(context, 0)) onnx::propagateShapeFromInputToOutput(context, 0, 0);
}

onnx::InferenceFunction if_channels_first(const onnx::InferenceFunction& infer) {
  return [infer](InferenceContext& context) {
    if (onnx::getAttribute(context, "channels_last", 0) == 0) infer(context);
  };
}

using FusedSchemas = std::map<std::pair<std::string, std::string>, onnx::OpSchema>;

FusedSchemas make_fused_schemas() {
  FusedSchemas schemas;
  const auto add = [&](const char* domain, std::initializer_list<const char*> ops,
                       const onnx::InferenceFunction& infer) {
    for (const char* op : ops) {
      schemas[{op, domain}].SetName(op).SetDomain(domain).TypeAndShapeInferenceFunction(infer);
    }
  };
  const auto as_for = [](const char* op) {
    return onnx::OpSchemaRegistry::Schema(op)->GetTypeAndShapeInferenceFunction();
  };
  add(kFusedDomain, {"BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding"},
      infer_like_input);
  add(kFusedDomain, {"GroupQueryAttention"}, infer_grouped_attention);
  add(kFusedDomain, {"GatherBlockQuantized"}, infer_gathered_blocks);
  add(kTensorRtDomain, {kNvfp4QuantizeOp}, infer_nvfp4_codes);
  add(kFusedDomain, {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"},
      infer_skip_norm);
  add(kFusedDomain, {"EmbedLayerNormalization"}, infer_embedding_norm);
  add(kFusedDomain, {"Attention"}, infer_attention);
  add(kFusedDomain, {"MultiHeadAttention"}, infer_multi_head_attention);
  add(kFusedDomain, {"FusedMatMul", "TransposeMatMul", "DynamicQuantizeMatMul"},
      infer_fused_matmul<0>);
  add(kFusedDomain, {"FusedConv"}, as_for("Conv"));
  add(kFusedDomain, {"FusedGemm"}, as_for("Gemm"));
  add(kFusedDomain, {"MatMulIntegerToFloat"}, infer_fused_matmul<2>);
  add(kFusedDomain, {"MatMulNBits"}, infer_packed_matmul);
  add(kFusedDomain, {"QGemm"}, infer_integer_gemm);
  add(kFusedDomain, {"QLinearAdd", "QLinearMul"}, infer_on_two_codes);
  add(kFusedDomain, {"QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"}, infer_like_input);
  add(kFusedDomain, {"QLinearAveragePool"}, if_channels_first(as_for("AveragePool")));
  add(kFusedDomain, {"QLinearGlobalAveragePool"}, if_channels_first(as_for("GlobalAveragePool")));
  add(kFusedDomain, {"QLinearConcat"}, infer_concat_of_codes);
  add("ai.onnx.ml", {"Scaler"}, infer_scaler);
  // The runtime puts its norms in ONNX's domain, at any opset. The others stand for fused operators
  // while wring runs them, also in opsets that lack them.
  add("", {"Gelu", "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"},
      infer_like_input);
  return schemas;
}

}  // namespace

const onnx::OpSchema* find_fused_schema(const std::string& op, const std::string& domain) {
  static const FusedSchemas kSchemas = make_fused_schemas();
  const auto found = kSchemas.find({op, domain});
  return found == kSchemas.end() ? nullptr : &found->second;
}

}  // namespace wring
