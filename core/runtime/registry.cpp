#include "core/runtime/registry.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "core/base/error.h"
#include "core/files/fused_domain.h"
#include "core/files/onnx.h"
#include "core/graph/packed/activation_rounding.h"
#include "core/graph/packed/unpack_node.h"
#include "core/graph/quantizer.h"
#include "core/graph/row_rounding.h"
#include "core/runtime/operators/attention.h"
#include "core/tensor/autodiff.h"

namespace wring {
namespace {

// clang-format off
constexpr std::array kReadOnlyShapes = {
    "ConstantOfShape", "EyeLike", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike", "Shape", "Size"};

constexpr std::array kWithoutGradient = {
    // Tests, logic and bits.
    "And", "BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Equal",
    "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "Not", "Or", "Xor",
    // Steps, choices and draws.
    "ArgMax", "ArgMin", "Bernoulli", "Ceil", "Floor", "Hardmax", "Multinomial", "NonMaxSuppression",
    "NonZero", "Range", "Round", "Sign", "Unique",
    // Integer codes. A QuantizeLinear that is fused with its DequantizeLinear does have a gradient.
    "DynamicQuantizeLSTM",
    "ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul",
    "QuantizeLinear", kUnpackOp, kNvfp4QuantizeOp, "GatherBlockQuantized",
    // Computed from plain numbers on the host.
    "CumProd", "Det", "DFT", "MelWeightMatrix", "STFT"};
// clang-format on

template <size_t count>
bool lists(const std::array<const char*, count>& ops, const std::string& op) {
  return std::ranges::find(ops, op) != ops.end();
}

// Runs `kernel` on detached inputs, and marks its results so that no gradient is lost unnoticed.
Kernel refusing_gradients(Kernel kernel, const Node& node) {
  return [kernel = std::move(kernel), name = node.name, op = node.op](Tensors& inputs) {
    if (!any_tracked(inputs)) return kernel(inputs);
    for (Tensor& input : inputs) input = detach(std::move(input));
    Tensors outputs = kernel(inputs);
    const std::string message = fmt::format(
        "node '{}' ({}) has no gradient, but lies between trained weights and the loss; freeze the "
        "layers before it, or put the loss on a tensor that comes before it",
        name, op);
    for (Tensor& output : outputs) {
      if (output.defined()) output = with_refused_gradient(std::move(output), message);
    }
    return outputs;
  };
}

Operator guarded(Operator entry) {
  if (lists(kReadOnlyShapes, entry.op)) return entry;
  entry.build = [build = std::move(entry.build)](NodeReader& reader) {
    Kernel kernel = build(reader);
    if (has_gradient(reader.node())) return kernel;
    return refusing_gradients(std::move(kernel), reader.node());
  };
  return entry;
}

std::vector<OperatorTable> all_tables() {
  return {
      // Shapes, layout and quantization.
      shape_operators(),
      assembly_operators(),
      quantization_operators(),

      // Arithmetic, reductions and indexing.
      elementwise_operators(),
      reduction_operators(),
      indexing_operators(),
      selection_operators(),
      random_operators(),

      // Layers.
      product_operators(),
      integer_product_operators(),
      pooling_operators(),
      normalization_operators(),
      resize_operators(),
      sampling_operators(),
      einsum_operators(),
      recurrent_operators(),
      signal_operators(),
      attention_operators(),
      decoder_operators(),
  };
}

std::unordered_map<std::string, Operator> index_tables() {
  std::unordered_map<std::string, Operator> operators;
  for (const OperatorTable& table : all_tables()) {
    for (const Operator& entry : table) {
      if (!operators.emplace(entry.op, guarded(entry)).second) {
        throw Error("operator {} is registered twice", entry.op);
      }
    }
  }
  return operators;
}

std::string_view domain_of_kernel(const std::string& op) {
  if (lists(std::array{kQuantizerOp, kRowRoundingOp, kUnpackOp, kRoundActivationsOp}, op)) {
    return kWringDomain;
  }
  if (op == kNvfp4QuantizeOp) return kTensorRtDomain;
  constexpr std::array kFused{attention::kOp, attention::kGroupedOp, "DynamicQuantizeLSTM",
                              "GatherBlockQuantized", "RotaryEmbedding"};
  return lists(kFused, op) ? kFusedDomain : "";
}

}  // namespace

const Operator* find_operator(const Node& node) {
  static const std::unordered_map<std::string, Operator> kOperators = index_tables();
  if (node.domain != domain_of_kernel(node.op)) return nullptr;
  const auto found = kOperators.find(node.op);
  return found == kOperators.end() ? nullptr : &found->second;
}

bool has_gradient(const Node& node) {
  if (node.op == "Cast") return is_floating(dtype_from_onnx(node.integer("to", 0)));
  return !lists(kWithoutGradient, node.op) && !lists(kReadOnlyShapes, node.op);
}

std::vector<std::string> operator_names() {
  std::vector<std::string> names;
  for (const auto& [name, entry] : index_tables()) names.push_back(name);
  return names;
}

}  // namespace wring
