#include "quant/lower/dynamic.h"

#include "core/files/onnx.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"

namespace wring {
namespace {

// ConvInteger takes signed weights only in the newest versions of ONNX Runtime.
constexpr uint8_t kUnsignedZero = 128;

Integers write_dynamic_quantizer(Node& node, Writer& writer) {
  const std::string& input = node.inputs[0];
  Integers result{writer.fresh(input + "/codes"), writer.fresh(input + "/scale"),
                  writer.fresh(input + "/zero_point")};
  writer.node({writer.fresh(input + "/DynamicQuantizeLinear"),
               "DynamicQuantizeLinear",
               {input},
               {result.codes, result.scale, result.zero_point}});
  // For any reader that stays a float layer; unread, it is removed.
  writer.node("DequantizeLinear", {result.codes, result.scale, result.zero_point}, node.outputs[0]);
  node.outputs.clear();
  return result;
}

Integers write_filters(const std::string& name, const Tensor& weight, const Quantizer& quantizer,
                       Writer& writer) {
  const Tensor& scale = quantizer.scale;
  return {
      writer.codes(name, quantized_codes(weight, quantizer) + kUnsignedZero, DType::kUInt8, false),
      writer.constant(name + "/scale",
                      scale.rank() == 0 ? scale : along_axis(scale, 1, weight.rank())),
      writer.constant(name + "/zero_point", Tensor::scalar(kUnsignedZero))};
}

// A Gemm's transposition and factor go into the constants.
Integers write_matrix(const Node& node, const Tensor& weight, const Quantizer& quantizer,
                      const Target& target, Writer& writer) {
  const std::string& name = node.inputs[1];
  Tensor codes = quantized_codes(weight, quantizer);
  if (transposes_operand(node, 1)) codes = swap_axes(codes, 0, 1);
  return {writer.codes(name, codes, DType::kInt8, is_packed(quantizer, target)),
          writer.constant(name + "/scale", quantizer.scale * node.real("alpha", 1)),
          writer.constant(name + "/zero_point", cast(quantizer.zero_point, DType::kInt8))};
}

// The layer's bias, as it is to be added to the product; "" if it has none.
std::string write_bias(const Node& node, int64_t weight_rank, Writer& writer) {
  const std::string& bias = node.input(2);
  if (bias.empty()) return "";
  const std::string name = node.name + "/bias";
  if (node.op == "Conv") {
    Shape shape(weight_rank - 1, 1);
    shape[0] = -1;
    return writer.node("Reshape", {bias, writer.constant(name + "/shape", Tensor::of(shape))},
                       writer.fresh(name));
  }
  const float beta = node.real("beta", 1);
  if (beta == 1) return bias;
  return writer.node("Mul", {bias, writer.constant(name + "/beta", Tensor::scalar(beta))},
                     writer.fresh(name));
}

class DynamicLowering {
 public:
  explicit DynamicLowering(const Target& target) : target_(target) {}

  void rewrite(Node& node, const GraphIndex& before, Writer& writer) {
    if (is_quantizer(node) && ranging_of(node) == Ranging::kDynamic) {
      Integers& integers = activations_[node.outputs[0]];
      integers = write_dynamic_quantizer(node, writer);
      return;
    }
    if (!activations_.contains(node.input(0)) || node.op == "ConvTranspose") return;
    const std::optional<Layer> layer = find_layer(node, before);
    const std::optional<Quantizer> quantizer = find_quantizer(before, node.input(1));
    if (!layer || layer->weight_input != 1 || !quantizer) return;
    write_layer(node, weights_of(node, layer->weight, *quantizer, writer), layer->weight.rank(),
                writer);
  }

 private:
  // Layers that read one matrix in the same way share its codes.
  const Integers& weights_of(const Node& node, const Tensor& weight, const Quantizer& quantizer,
                             Writer& writer) {
    const auto [entry, is_new] = weights_.try_emplace(
        {node.inputs[1], node.op == "Conv", output_axis(node), node.real("alpha", 1)});
    if (is_new) {
      entry->second = node.op == "Conv" ? write_filters(node.inputs[1], weight, quantizer, writer)
                                        : write_matrix(node, weight, quantizer, target_, writer);
    }
    return entry->second;
  }

  void write_layer(Node& node, const Integers& weights, int64_t weight_rank, Writer& writer) const {
    Integers data = activations_.at(node.inputs[0]);
    if (transposes_operand(node, 0)) {
      data.codes = writer.node("Transpose", {data.codes}, writer.fresh(data.codes + "/transposed"));
    }
    write_integer_product(node, data, weights, write_bias(node, weight_rank, writer), writer);
  }

  const Target& target_;
  std::map<std::string, Integers> activations_;  // by the quantizer's output
  std::map<std::tuple<std::string, bool, int64_t, float>, Integers> weights_;
};

}  // namespace

void write_integer_product(Node& node, const Integers& data, const Integers& weights,
                           const std::string& bias, Writer& writer) {
  const std::string output = node.outputs[0];
  if (node.op != "Conv") node.attributes.clear();
  node.op = node.op == "Conv" ? "ConvInteger" : "MatMulInteger";
  node.inputs = {data.codes, weights.codes, data.zero_point, weights.zero_point};
  node.outputs = {writer.fresh(output + "/integer")};

  const std::string sums = writer.node("Cast", node.outputs, writer.fresh(output + "/sums"),
                                       {{"to", dtype_to_onnx(DType::kFloat32)}});
  const std::string scale =
      writer.node("Mul", {data.scale, weights.scale}, writer.fresh(output + "/step"));
  const std::string product =
      writer.node("Mul", {sums, scale}, bias.empty() ? output : writer.fresh(output + "/product"));
  if (!bias.empty()) writer.node("Add", {product, bias}, output);
}

void lower_dynamic_layers(Model& model, const Target& target) {
  DynamicLowering lowering(target);
  rewrite_nodes(model, [&](Node& node, const GraphIndex& before, Writer& writer) {
    lowering.rewrite(node, before, writer);
  });
}

}  // namespace wring
