// What each of ONNX Runtime's fused operators computes.
#include <algorithm>
#include <numeric>

#include "core/base/error.h"
#include "core/files/fused_domain.h"
#include "core/runtime/fused/definition.h"
#include "core/runtime/operators/attention.h"

namespace wring {
namespace {

constexpr float kFusedEpsilon = 1e-12F;
constexpr int64_t kOpsetWithSplitCount = 18;

template <bool approximates, size_t inputs>
void define_gelu(NodeReader& /*node*/, Definition& body) {
  body.expect({0}, inputs, 1);
  body.add_main("Gelu", {body.plus(body.input(0), body.input(1))},
                {{"approximate", approximates ? "tanh" : "none"}});
  body.give(0);
}

void define_quick_gelu(NodeReader& node, Definition& body) {
  body.expect({0}, 1, 1);
  const std::string steep =
      body.add("Mul", {body.input(0), body.number(node.get("alpha", 1.702F))});
  body.add_main("Mul", {body.input(0), body.add("Sigmoid", {steep})});
  body.give(0);
}

void define_simplified_norm(NodeReader& node, Definition& body) {
  body.expect({0, 1}, 2, 1);
  Definition::Attributes attributes;
  copy_attributes<int64_t>(node, {"axis", "stash_type"}, attributes);
  copy_attributes<float>(node, {"epsilon"}, attributes);
  body.add_main("RMSNormalization", {body.input(0), body.input(1)}, attributes);
  body.give(0);
}

template <bool is_centred>
void define_skip_norm(NodeReader& node, Definition& body) {
  const size_t bias = is_centred ? 4 : 3;
  body.expect({0, 1, 2}, bias + 1, 4);
  if (!is_centred && (node.wants_output(1) || node.wants_output(2))) {
    throw InputError("the outputs of statistics are not supported");
  }
  body.add("Add", {body.plus(body.input(0), body.input(bias)), body.input(1)});
  if (node.wants_output(3)) body.give(3);
  body.add_main(is_centred ? "LayerNormalization" : "RMSNormalization",
                {body.last().outputs[0], body.input(2), is_centred ? body.input(3) : ""},
                {{"epsilon", node.get("epsilon", kFusedEpsilon)}});
  body.give(0);
  if (node.wants_output(1) || node.wants_output(2)) {
    body.last().outputs = {body.output(0), body.output(1), body.output(2)};
  }
}

std::string size_along(Definition& body, const std::string& x, int64_t axis) {
  return body.add("Gather", {body.add("Shape", {x}), body.constant(Tensor::scalar(axis))});
}

std::string count_to(Definition& body, const std::string& limit) {
  return body.add("Range", {body.constant(Tensor::scalar<int64_t>(0)), limit,
                            body.constant(Tensor::scalar<int64_t>(1))});
}

void define_embedding_norm(NodeReader& node, Definition& body) {
  enum : uint8_t { kIds, kSegments, kWords, kPlaces, kKinds, kGain, kShift, kMask, kPositions };
  body.expect({kIds, kWords, kPlaces, kGain, kShift}, kPositions + 1, 3);
  node.find<int64_t>("mask_index_type");  // says only whether that output exists
  std::string sum = body.add_main("Gather", {body.input(kWords), body.input(kIds)});
  if (node.has_input(kSegments)) {
    body.expect({kKinds}, kPositions + 1, 3);
    sum = body.plus(sum, body.add("Gather", {body.input(kKinds), body.input(kSegments)}));
  }
  const std::string positions = node.has_input(kPositions)
                                    ? body.input(kPositions)
                                    : count_to(body, size_along(body, body.input(kIds), 1));
  body.add("SkipLayerNormalization",
           {sum, body.add("Gather", {body.input(kPlaces), positions}), body.input(kGain),
            body.input(kShift)},
           {{"epsilon", node.get("epsilon", kFusedEpsilon)}});
  body.last().domain = kFusedDomain;
  body.give(0);
  if (node.wants_output(2)) body.last().outputs = {body.output(0), "", "", body.output(2)};
  if (!node.wants_output(1)) return;

  // The ones in each row of the mask; with no mask, zeros.
  const std::string ones =
      node.has_input(kMask)
          ? cast_to(
                body,
                body.add("Equal", {body.input(kMask), body.constant(Tensor::scalar<int32_t>(1))}),
                DType::kInt32)
          : body.add("Sub", {body.input(kIds), body.input(kIds)});
  body.add("ReduceSum", {ones, body.integers({1})}, {{"keepdims", int64_t{0}}});
  body.give(1);
}

enum PackedAttentionInput : uint8_t {
  kData,
  kPacked,
  kPackedBias,
  kMaskIndex,
  kPast,
  kAddedScores
};

bool is_same_size(const Dimension& a, const Dimension& b) {
  return a.size >= 0 ? a.size == b.size : !a.symbol.empty() && a.symbol == b.symbol;
}

// Attention's vector holds each row's end, and then perhaps each row's start. MultiHeadAttention
// takes no starts, so a vector that may have them is spelled out as a flag for each key.
std::string mask_of_keys(Definition& body) {
  const auto mask = body.input_shape(kMaskIndex);
  const auto data = body.input_shape(kData);
  if (!mask || mask->size() != 1 ||
      (data && !data->empty() && is_same_size(mask->front(), data->front()))) {
    return body.input(kMaskIndex);
  }
  const std::string rows =
      body.add("Unsqueeze", {size_along(body, body.input(kData), 0), body.integers({0})});
  const std::string bounds = cast_to(body, body.input(kMaskIndex), DType::kInt64);
  const std::string zeros = body.add("Sub", {bounds, bounds});
  const std::string both = body.add("Concat", {bounds, zeros}, {{"axis", int64_t{0}}});
  const auto column = [&](const std::string& from, const std::string& to) {
    return body.add("Unsqueeze", {body.add("Slice", {both, from, to}), body.integers({1})});
  };
  const std::string ends = column(body.integers({0}), rows);
  const std::string starts = column(rows, body.plus(rows, rows));
  std::string count = size_along(body, body.input(kData), 1);
  if (!body.input(kPast).empty()) count = body.plus(count, size_along(body, body.input(kPast), 3));
  const std::string keys = count_to(body, count);
  const std::string is_before_end = body.add("Less", {keys, ends});
  return cast_to(body, body.add("And", {is_before_end, body.add("LessOrEqual", {starts, keys})}),
                 DType::kInt32);
}

// Queries, keys and values.
Definition::Names project(NodeReader& node, Definition& body) {
  const std::string all = body.plus(
      body.add_main("MatMul", {body.input(kData), body.input(kPacked)}), body.input(kPackedBias));
  const auto sizes = node.find<std::vector<int64_t>>("qkv_hidden_sizes");
  if (sizes && sizes->size() != 3) node.refuse("qkv_hidden_sizes", "needs 3 values");
  body.add("Split", {all, sizes ? body.integers(*sizes) : ""}, {{"axis", int64_t{2}}});
  if (!sizes && node.opset() >= kOpsetWithSplitCount) {
    body.last().attributes["num_outputs"] = int64_t{3};
  }
  return body.last().outputs = {body.fresh("query"), body.fresh("key"), body.fresh("value")};
}

void define_attention(NodeReader& node, Definition& body) {
  for (const char* name : {"do_rotary", "past_present_share_buffer", "rotary_embedding_dim"}) {
    if (node.flag(name, false)) node.refuse(name, "is not supported");
  }
  body.expect({kData, kPacked}, kAddedScores + 1, 2);
  Definition::Attributes attributes{{"num_heads", node.require<int64_t>("num_heads")}};
  copy_attributes<int64_t>(node, {"unidirectional"}, attributes);
  copy_attributes<float>(node, {"mask_filter_value", "scale"}, attributes);

  Definition::Names inputs = project(node, body);
  inputs.insert(inputs.end(), {"", mask_of_keys(body), body.input(kAddedScores)});
  for (int64_t half = 0; half < 2 && node.has_input(kPast); ++half) {
    inputs.push_back(body.add("Gather", {body.input(kPast), body.constant(Tensor::scalar(half))}));
  }
  body.add(attention::kOp, inputs, attributes);
  body.last().domain = kFusedDomain;
  body.give(0);
  if (!node.wants_output(1) && !node.has_input(kPast)) return;

  Definition::Names halves{body.fresh("keys"), body.fresh("values")};
  body.last().outputs = {body.output(0), halves[0], halves[1]};
  if (!node.wants_output(1)) return;
  for (std::string& half : halves) half = body.add("Unsqueeze", {half, body.integers({0})});
  body.add("Concat", halves, {{"axis", int64_t{0}}});
  body.give(1);
}

// `transBatch` moves the first axis to just before the last, and then `trans` swaps the last two.
std::string transposed_operand(NodeReader& node, Definition& body, size_t input) {
  const std::string letter = input == 0 ? "A" : "B";
  const bool moves_first = node.flag("transBatch" + letter, false);
  const bool swaps = node.flag("trans" + letter, false);
  const auto shape = body.input_shape(input);
  if ((!moves_first && !swaps) || (shape && shape->size() < 2)) return body.input(input);
  if (!shape) {
    const std::string equation =
        std::string(moves_first ? "i...j" : "...ij") + (swaps ? "->...ji" : "->...ij");
    return body.add("Einsum", {body.input(input)}, {{"equation", equation}});
  }
  std::vector<int64_t> order(shape->size());
  std::iota(order.begin(), order.end(), 0);
  if (moves_first) std::rotate(order.begin(), order.begin() + 1, order.end() - 1);
  if (swaps) std::swap(order.end()[-2], order.back());
  return body.add("Transpose", {body.input(input)}, {{"perm", order}});
}

void define_fused_matmul(NodeReader& node, Definition& body) {
  body.expect({0, 1}, 2, 1);
  const std::string product = body.add_main(
      "MatMul", {transposed_operand(node, body, 0), transposed_operand(node, body, 1)});
  if (const float alpha = node.get("alpha", 1.0F); alpha != 1) {
    body.add("Mul", {product, body.number(alpha)});
  }
  body.give(0);
}

void define_fused_gemm(NodeReader& node, Definition& body) {
  body.expect({0, 1}, 3, 1);
  Definition::Attributes attributes;
  copy_attributes<int64_t>(node, {"transA", "transB"}, attributes);
  copy_attributes<float>(node, {"alpha", "beta"}, attributes);
  const std::string product =
      body.add_main("Gemm", {body.input(0), body.input(1), body.input(2)}, attributes);
  static const std::map<std::string, Definition::Names> kParameters{
      {"Elu", {"alpha"}},
      {"HardSigmoid", {"alpha", "beta"}},
      {"LeakyRelu", {"alpha"}},
      {"Relu", {}},
      {"Selu", {"alpha", "gamma"}},
      {"Sigmoid", {}},
      {"Softplus", {}},
      {"Softsign", {}},
      {"Tanh", {}},
      {"ThresholdedRelu", {"alpha"}}};
  if (const std::string op = node.get<std::string>("activation", ""); !op.empty()) {
    if (!kParameters.contains(op)) node.refuse("activation", "is '" + op + "', which wring lacks");
    body.add(op, {product});
    for (const std::string& name : kParameters.at(op)) {
      if (const auto value = node.find<float>("activation_" + name)) {
        body.last().attributes[name] = *value;
      }
    }
  }
  body.give(0);
}

void activate_fused_conv(NodeReader& node, Definition& body, const std::string& sum) {
  static const std::map<std::string, Definition::Names> kParameters{
      {"Clip", {"min", "max"}}, {"HardSigmoid", {"alpha", "beta"}},
      {"LeakyRelu", {"alpha"}}, {"Relu", {}},
      {"Sigmoid", {}},          {"Tanh", {}}};
  const auto op = node.get<std::string>("activation", "");
  if (op.empty()) return;
  if (!kParameters.contains(op)) node.refuse("activation", "is '" + op + "', which wring lacks");
  const Definition::Names& names = kParameters.at(op);
  const auto values = node.get<std::vector<float>>("activation_params", {});
  if (values.size() != names.size()) {
    node.refuse("activation_params", fmt::format("needs {} values for {}", names.size(), op));
  }
  if (op == "Clip") {
    body.add(op, {sum, body.number(values[0]), body.number(values[1])});
    return;
  }
  body.add(op, {sum});
  for (size_t i = 0; i < names.size(); ++i) body.last().attributes[names[i]] = values[i];
}

void define_fused_conv(NodeReader& node, Definition& body) {
  body.expect({0, 1}, 4, 1);
  Definition::Attributes attributes;
  copy_attributes<std::string>(node, {"auto_pad"}, attributes);
  copy_attributes<int64_t>(node, {"group"}, attributes);
  copy_attributes<std::vector<int64_t>>(node, {"dilations", "kernel_shape", "pads", "strides"},
                                        attributes);
  const std::string product =
      body.add_main("Conv", {body.input(0), body.input(1), body.input(2)}, attributes);
  activate_fused_conv(node, body, body.plus(product, body.input(3)));
  body.give(0);
}

void define_scaler(NodeReader& node, Definition& body) {
  body.expect({0}, 1, 1);
  const auto numbers = [&](const char* name) {
    return body.constant(Tensor::of(node.require<std::vector<float>>(name)));
  };
  const std::string x = cast_to(body, body.input(0), DType::kFloat32);
  const std::string centred = body.add("Sub", {x, numbers("offset")});
  body.add_main("Mul", {centred, numbers("scale")});
  body.give(0);
}

}  // namespace

const FusedOperator* find_fused_operator(const Node& node) {
  static const FusedOperator kSimplifiedNorm{define_simplified_norm};
  static const FusedOperator kScaler{define_scaler};
  static const FusedOperators kQuantized = quantized_fused_operators();
  static const FusedOperators kOperators{
      {"Attention", {define_attention, {kPacked}}},
      {"BiasGelu", {define_gelu<false, 2>}},
      {"EmbedLayerNormalization", {define_embedding_norm, {2}}},
      {"FastGelu", {define_gelu<true, 2>}},
      {"FusedConv", {define_fused_conv, {1}}},
      {"FusedGemm", {define_fused_gemm, {0, 1}}},
      {"FusedMatMul", {define_fused_matmul, {0, 1}}},
      {"Gelu", {define_gelu<false, 1>}},
      {"QuickGelu", {define_quick_gelu}},
      {"SkipLayerNormalization", {define_skip_norm<true>}},
      {"SkipSimplifiedLayerNormalization", {define_skip_norm<false>}},
      {"TransposeMatMul", {define_fused_matmul, {0, 1}}},
  };
  // The runtime puts this one in ONNX's own domain.
  if (node.domain.empty() && node.op == "SimplifiedLayerNormalization") return &kSimplifiedNorm;
  // scikit-learn's pipelines have this one before their layers, where it cannot be carried.
  if (node.domain == "ai.onnx.ml" && node.op == "Scaler") return &kScaler;
  if (node.domain != kFusedDomain) return nullptr;
  for (const FusedOperators* table : {&kOperators, &kQuantized}) {
    if (const auto found = table->find(node.op); found != table->end()) return &found->second;
  }
  return nullptr;
}

}  // namespace wring
