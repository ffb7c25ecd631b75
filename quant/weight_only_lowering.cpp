#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/graph/onnx.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "quant/rewriting.h"
#include "quant/weight_only.h"
#include "quant/weights.h"

namespace wring {
namespace {

constexpr int64_t kOpsetWithHalfScales = 19;

DType code_type(IntegerRange codes) {
  for (const DType type : {DType::kInt4, DType::kUInt4, DType::kInt8}) {
    if (codes == range_of(type)) return type;
  }
  return DType::kUInt8;
}

std::optional<Quantizer> weight_only_quantizer(const std::string& tensor, const GraphIndex& index) {
  const std::optional<Quantizer> quantizer = find_quantizer(index, tensor);
  return quantizer && quantizer->is_weight_only ? quantizer : std::nullopt;
}

bool transposes_weights(const Node& layer) { return layer.integer("transB", 0) != 0; }

// 0 if no layer is quantized so.
int64_t needed_opset(const Model& model) {
  const GraphIndex index(model.graph);
  int64_t opset = 0;
  for_each_node(model.graph, [&](const Node& node) {
    const auto quantizer =
        is_quantizer(node) ? weight_only_quantizer(node.outputs[0], index) : std::nullopt;
    if (!quantizer) return;
    const bool is_half = index.constant(node.inputs[0])->dtype() == DType::kFloat16;
    opset = std::max(opset, is_half ? kOpsetWithHalfScales : kOldestOpset);
    if (quantizer->block != 0 || quantizer->codes.highest <= range_of(DType::kUInt4).highest) {
      opset = kOpsetWithInt4;
    }
  });
  return opset;
}

bool is_clamp(const Node& node) { return node.op == "Relu" || node.op == "Clip"; }

bool feeds_quantizer(const std::string& tensor, const GraphIndex& index) {
  return std::ranges::any_of(index.uses(tensor), [&](const GraphIndex::Use& use) {
    const Node& reader = *use.node;
    const bool passes_on = only_moves_values(reader) || is_clamp(reader);
    return use.input == 0 &&
           (is_quantizer(reader) || (passes_on && feeds_quantizer(reader.outputs[0], index)));
  });
}

// The runtime takes a Relu or Clip after a product for the start of a quantizer. By then it may
// have merged a MatMul with its Add.
bool seems_requantized(const Node& layer, const GraphIndex& index) {
  const Node* reader = index.sole_consumer(layer.outputs[0]);
  const bool adds_bias = layer.op == "MatMul" && reader != nullptr && reader->op == "Add";
  const std::string& output = (adds_bias ? *reader : layer).outputs[0];
  const auto clamps = [](const GraphIndex::Use& use) { return is_clamp(*use.node); };
  return feeds_quantizer(output, index) ||
         (layer.op != "Conv" && std::ranges::any_of(index.uses(output), clamps));
}

// Next to an activation's quantizer, the runtime would take the layer for an integer one, or for
// none that it can fuse. A one-input Sum changes nothing, and hides the neighbour.
void shield(Node& layer, const GraphIndex& before, Writer& writer) {
  if (comes_from_quantizer(layer.inputs[0], before)) {
    layer.inputs[0] =
        writer.node("Sum", {layer.inputs[0]}, writer.fresh(layer.name + "/float_input"));
  }
  if (seems_requantized(layer, before)) {
    const std::string output =
        std::exchange(layer.outputs[0], writer.fresh(layer.name + "/float_output"));
    writer.node("Sum", layer.outputs, output);
  }
}

void write_integers(const std::string& name, const Tensor& weight, const Quantizer& quantizer,
                    bool transposes, const std::string& output, Writer& writer) {
  const auto constant = [&](const char* suffix, const Tensor& values, DType type) {
    const Tensor converted = cast(values, type);
    return writer.constant(
        name + suffix, transposes && values.rank() == 2 ? swap_axes(converted, 0, 1) : converted);
  };
  const DType type = code_type(quantizer.codes);
  std::vector<std::string> inputs{
      constant("/codes", quantized_codes(cast(weight, DType::kFloat32), quantizer), type),
      constant("/scale", quantizer.scale, weight.dtype())};
  if (quantizer.codes.lowest == 0) {
    inputs.push_back(constant("/zero_point", quantizer.zero_point, type));
  }
  std::map<std::string, Attribute> attributes{
      {"axis", transposes ? 1 - quantizer.axis : quantizer.axis}};
  if (quantizer.block != 0) attributes["block_size"] = quantizer.block;
  writer.node("DequantizeLinear", inputs, output, attributes);
}

}  // namespace

void lower_weight_only(Model& model) {
  const int64_t opset = needed_opset(model);
  if (opset == 0) return;
  raise_opset(model, opset);

  // The runtime fuses no Gemm that transposes its weights, so they are stored transposed instead.
  // A quantizer comes before its readers.
  std::map<std::string, std::string> transposed;
  rewrite_nodes(model, [&](Node& node, const GraphIndex& before, Writer& writer) {
    if (is_product(node) && weight_only_quantizer(node.inputs[1], before)) {
      shield(node, before, writer);
      if (transposes_weights(node)) node.inputs[1] = transposed.at(node.inputs[1]);
      node.attributes.erase("transB");
    }
    if (!is_quantizer(node)) return;
    const std::string output = node.outputs[0];
    const std::optional<Quantizer> quantizer = weight_only_quantizer(output, before);
    if (!quantizer) return;
    std::set<bool> forms;
    for (const GraphIndex::Use& use : before.uses(output)) {
      forms.insert(transposes_weights(*use.node));
    }
    transposed[output] = writer.fresh(output + "/transposed");
    for (const bool transposes : forms) {
      write_integers(node.inputs[0], *before.constant(node.inputs[0]), *quantizer, transposes,
                     transposes ? transposed[output] : output, writer);
    }
    node.outputs.clear();
  });
}

}  // namespace wring
