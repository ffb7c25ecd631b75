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

Axes operand_axes(InferenceContext& context, size_t input, const std::string& letter) {
  Axes axes = input_axes(context, input);
  if (axes.size() < 2) return {};
  if (onnx::getAttribute(context, "transBatch" + letter, 0) != 0) {
    std::rotate(axes.begin(), axes.begin() + 1, axes.end() - 1);
  }
  if (onnx::getAttribute(context, "trans" + letter, 0) != 0) std::swap(axes.end()[-2], axes.back());
  return axes;
}

void infer_fused_matmul(InferenceContext& context) {
  const Axes left = operand_axes(context, 0, "A");
  const Axes right = operand_axes(context, 1, "B");
  Axes axes;
  if (!left.empty() && !right.empty()) {
    const auto batch_of = [](const Axes& operand) {
      onnx::TensorShapeProto shape;
      shape.mutable_dim()->Add(operand.begin(), operand.end() - 2);
      return shape;
    };
    onnx::TensorShapeProto batch;
    onnx::bidirectionalBroadcastShapeInference(batch_of(left), batch_of(right), batch);
    axes.assign(batch.dim().begin(), batch.dim().end());
    axes.insert(axes.end(), {left.end()[-2], right.back()});
  }
  set_output(context, 0, 0, axes);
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
  add(kFusedDomain, {"BiasGelu", "FastGelu", "Gelu", "QuickGelu"}, infer_like_input);
  add(kFusedDomain, {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"},
      infer_skip_norm);
  add(kFusedDomain, {"EmbedLayerNormalization"}, infer_embedding_norm);
  add(kFusedDomain, {"Attention"}, infer_attention);
  add(kFusedDomain, {"MultiHeadAttention"}, infer_multi_head_attention);
  add(kFusedDomain, {"FusedMatMul", "TransposeMatMul"}, infer_fused_matmul);
  add(kFusedDomain, {"FusedConv"}, as_for("Conv"));
  add(kFusedDomain, {"FusedGemm"}, as_for("Gemm"));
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
