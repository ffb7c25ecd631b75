#include <algorithm>
#include <map>
#include <utility>

#include "core/files/onnx.h"
#include "core/graph/pieces.h"
#include "core/graph/spill.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "quant/lower/rewriting.h"
#include "quant/round/weight_only.h"

namespace wring {
namespace {

std::optional<Quantizer> find_weight_only(const std::string& tensor, const GraphIndex& index) {
  const std::optional<Quantizer> quantizer = find_quantizer(index, tensor);
  return quantizer && quantizer->is_weight_only ? quantizer : std::nullopt;
}

// 0 if no layer is quantized so.
int64_t needed_opset(const Model& model) {
  const GraphIndex index(model.graph);
  int64_t opset = 0;
  for_each_node(model.graph, [&](const Node& node) {
    const auto quantizer =
        is_quantizer(node) ? find_weight_only(node.outputs[0], index) : std::nullopt;
    if (!quantizer) return;
    const bool is_half = index.constant(node.inputs[0])->dtype() != DType::kFloat32;
    opset = std::max(
        opset, is_half || format_of(*quantizer).is_small_float() ? kOpsetWithFp8 : kOldestOpset);
    if (quantizer->block != 0 || quantizer->codes.highest <= range_of(DType::kUInt4).highest) {
      opset = kOpsetWithInt4;
    }
  });
  return opset;
}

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

// One of DequantizeLinear's inputs.
struct Part {
  std::string name;
  Tensor values;  // undefined once it is stored, under that name
};

// The codes, scales and any zero points of the layer's weights, for a layer that transposes
// nothing.
std::vector<Part> integer_parts(const Node& layer, const GraphIndex& index, Spill& spill) {
  const std::string& name = index.producer(layer.inputs[1])->inputs[0];
  const Tensor& weight = *index.constant(name);
  const Quantizer quantizer = *find_quantizer(index, layer.inputs[1]);
  const NumberFormat format = format_of(quantizer);
  const auto packed_codes = [&](Tensor values, Grids grids) {
    return format.pack(format.encode(std::move(values), std::move(grids)));
  };
  std::vector<Part> parts{
      {name + "/codes", over_grids(weight, {quantizer.scale, quantizer.zero_point}, quantizer.axis,
                                   quantizer.block, format.packed_type(), packed_codes)},
      {name + "/scale", cast(quantizer.scale, weight.dtype())}};
  if (format.symmetry == Symmetry::kAsymmetric) {
    parts.push_back({name + "/zero_point", format.pack(quantizer.zero_point)});
  }
  std::vector<Tensor*> tensors;
  for (auto& [part, values] : parts) {
    if (transposes_operand(layer) && values.rank() == 2) values = swap_axes(values, 0, 1);
    tensors.push_back(&values);
  }
  spill.move_out(tensors);
  return parts;
}

// ONNX Runtime fuses a layer only with constants of its own graph, and fails to load one that reads
// an outer graph's. So matrices that several layers read are stored once, transposed, and each
// layer turns them back, which the runtime folds into a copy for each branch.
std::vector<Part> store_shared(const Node& layer, std::vector<Part> parts, Writer& writer) {
  for (auto& [name, values] : parts) {
    if (values.rank() < 2) continue;
    name = writer.constant(name, layer.op == "Conv" ? values : swap_axes(values, 0, 1));
    values = {};
  }
  return parts;
}

// Gives the weights, for a layer that transposes nothing.
std::string dequantize_weights(const Node& layer, const std::vector<Part>& parts,
                               const GraphIndex& index, Writer& writer) {
  std::vector<std::string> inputs;
  for (const auto& [name, values] : parts) {
    if (values.defined()) {
      inputs.push_back(writer.constant(name, values));
    } else {
      inputs.push_back(layer.op == "Conv"
                           ? name
                           : writer.node("Transpose", {name}, writer.fresh(name + "/transposed")));
    }
  }
  const Quantizer quantizer = *find_quantizer(index, layer.inputs[1]);
  std::map<std::string, Attribute> attributes{
      {"axis", transposes_operand(layer) ? 1 - quantizer.axis : quantizer.axis}};
  if (quantizer.block != 0) attributes["block_size"] = quantizer.block;
  const std::string output = writer.fresh(layer.name + "/weights");
  if (index.producer(layer.inputs[1])->integer(kUnfusedAttribute, 0) == 0) {
    return writer.node("DequantizeLinear", inputs, output, attributes);
  }
  // The runtime folds a Cast and a Mul as it loads. It runs a DequantizeLinear each time, but that
  // is the only form for blocks and 4 bits; a one-input Sum hides it from the layer.
  const std::string floats = writer.fresh(layer.name + "/floats");
  if (quantizer.block != 0 || inputs.size() > 2 || format_of(quantizer).bits != 8) {
    return writer.node("Sum", {writer.node("DequantizeLinear", inputs, floats, attributes)},
                       output);
  }
  const DType type = index.constant(index.producer(layer.inputs[1])->inputs[0])->dtype();
  writer.node("Cast", {inputs[0]}, floats, {{"to", dtype_to_onnx(type)}});
  return writer.node("Mul", {floats, inputs[1]}, output);
}

}  // namespace

void lower_weight_only(Model& model, const Target& target) {
  const int64_t opset = needed_opset(model);
  if (opset == 0) return;
  raise_opset(model, opset);

  // By the quantizer's output. It comes before its readers, which all read it alike.
  std::map<std::string, std::vector<Part>> shared;
  std::map<std::string, std::string> dequantized;
  Spill spill;
  rewrite_nodes(model, [&](Node& node, const GraphIndex& before, Writer& writer) {
    if (is_product(node) && find_weight_only(node.inputs[1], before)) {
      shield(node, before, writer);
      std::string& weights = node.inputs[1];
      weights =
          dequantized.contains(weights)
              ? dequantized.at(weights)
              : dequantize_weights(node,
                                   shared.contains(weights) ? shared.at(weights)
                                                            : integer_parts(node, before, spill),
                                   before, writer);
      stop_transposing_weights(node);  // the runtime fuses no Gemm that transposes its weights
    } else if (is_quantizer(node) && find_weight_only(node.outputs[0], before)) {
      const std::vector<GraphIndex::Use>& readers = before.uses(node.outputs[0]);
      if (readers.size() <= 1) return;
      const Node& layer = *readers.front().node;
      // Paddle has no int4 to transpose.
      const bool has_four_bits =
          is_four_bits(format_of(*find_quantizer(before, node.outputs[0])).packed_type());
      if (target.needs_codes_dequantized || (target.loads_paddle_models && has_four_bits)) {
        dequantized[node.outputs[0]] =
            dequantize_weights(layer, integer_parts(layer, before, spill), before, writer);
      } else {
        shared[node.outputs[0]] = store_shared(layer, integer_parts(layer, before, spill), writer);
      }
    }
  });
}

}  // namespace wring
