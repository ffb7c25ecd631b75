#include "quant/lower/stored_weights.h"

#include <algorithm>
#include <numeric>

#include "core/files/onnx.h"
#include "core/runtime/operators/recurrent.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "quant/lower/rewriting.h"

namespace wring {
namespace {

// The names of a stored weight's constants.
struct CodesAndScales {
  std::string codes;
  std::string scale;
};

std::string write_scaled(const CodesAndScales& parts, const std::string& output, Writer& writer) {
  const std::string floats = writer.node("Cast", {parts.codes}, writer.fresh(output + "/floats"),
                                         {{"to", dtype_to_onnx(DType::kFloat32)}});
  return writer.node("Mul", {floats, parts.scale}, output);
}

// A weight behind its quantizer.
struct RoundedWeight {
  std::string name;
  Tensor values;
  Quantizer quantizer;

  static RoundedWeight behind(const std::string& tensor, const GraphIndex& index) {
    const std::string& name = index.producer(tensor)->inputs[0];
    return {name, *index.constant(name), *find_quantizer(index, tensor)};
  }

  Tensor codes() const {
    const bool is_wide = quantizer.format == kWideWeightFormat;
    return cast(quantized_codes(values, quantizer), is_wide ? DType::kInt16 : DType::kInt8);
  }

  bool has_vector_of_scales() const { return quantizer.scale.rank() == 1; }

  bool has_scales_for(const Node& lookup) const {
    if (quantizer.block != 0) return false;
    return !has_vector_of_scales() ||
           normalize_axis(lookup.integer("axis", 0), values.rank()) == quantizer.axis;
  }
};

// Transposed to [directions, inputs, gates], with a scale and a zero point for each gate.
void write_integer_lstm(Node& node, const GraphIndex& before, Writer& writer) {
  constexpr size_t kLstmInputs = 8;
  node.inputs.resize(kLstmInputs);
  node.inputs[0] = before.producer(node.inputs[0])->inputs[0];  // it does that rounding itself
  for (const size_t input : {1, 2}) {
    const RoundedWeight weight = RoundedWeight::behind(node.inputs[input], before);
    const Tensor scale = squeeze(weight.quantizer.scale, -1);
    node.inputs[input] = writer.constant(weight.name + "/codes", swap_axes(weight.codes(), 1, 2));
    node.inputs.push_back(writer.constant(weight.name + "/scale", scale));
    node.inputs.push_back(
        writer.constant(weight.name + "/zero_point", full(scale.shape(), 0, DType::kInt8)));
  }
  node.op = "DynamicQuantizeLSTM";
  node.domain = "com.microsoft";
  node.attributes.erase(kRoundsState);
  node.attributes.erase("layout");
}

class StoredWeightLowering {
 public:
  // A quantizer comes before its readers. What none of them reads in the end is removed.
  void rewrite(Node& node, const GraphIndex& before, Writer& writer) {
    if (is_stored_weight(node)) {
      write_whole(node, before, writer);
    } else if (node.attributes.contains(kRoundsState)) {
      write_integer_lstm(node, before, writer);
    } else if (node.op == "Gather" && stored_.contains(node.input(0))) {
      write_lookup(node, before, writer);
    }
  }

  std::set<std::string> folded() const {
    std::set<std::string> names;
    for (const auto& [name, parts] : stored_) names.insert(name);
    return names;
  }

 private:
  void write_whole(Node& node, const GraphIndex& before, Writer& writer) {
    const std::string output = node.outputs[0];
    const RoundedWeight weight = RoundedWeight::behind(output, before);
    const Tensor& scale = weight.quantizer.scale;
    const std::string codes = writer.constant(weight.name + "/codes", weight.codes());
    stored_[output] = {codes, writer.constant(weight.name + "/scale", scale)};
    const Tensor spread = weight.has_vector_of_scales()
                              ? along_axis(scale, weight.quantizer.axis, weight.values.rank())
                              : scale;
    write_scaled({codes, writer.constant(weight.name + "/step", spread)}, output, writer);
    node.outputs.clear();
  }

  // The node keeps its name, and looks up the codes.
  void write_lookup(Node& node, const GraphIndex& before, Writer& writer) const {
    const RoundedWeight table = RoundedWeight::behind(node.inputs[0], before);
    if (!table.has_scales_for(node)) return;
    auto [codes, scale] = stored_.at(node.inputs[0]);
    const std::string output = node.outputs[0];
    node.inputs[0] = codes;
    node.outputs[0] = writer.fresh(output + "/codes");
    if (table.has_vector_of_scales()) {
      scale = writer.node("Gather", {scale, node.inputs[1]}, writer.fresh(output + "/scale"));
      Shape last_axes(table.values.rank() - 1 - table.quantizer.axis);
      std::iota(last_axes.begin(), last_axes.end(), -std::ssize(last_axes));
      if (!last_axes.empty()) {
        const std::string axes = writer.constant(output + "/axes", Tensor::of(last_axes));
        scale = writer.node("Unsqueeze", {scale, axes}, writer.fresh(output + "/step"));
      }
    }
    write_scaled({node.outputs[0], scale}, output, writer);
  }

  std::map<std::string, CodesAndScales> stored_;  // by the quantizer's output
};

}  // namespace

std::set<std::string> lower_stored_weights(Model& model) {
  StoredWeightLowering lowering;
  rewrite_nodes(model, [&](Node& node, const GraphIndex& before, Writer& writer) {
    lowering.rewrite(node, before, writer);
  });
  return lowering.folded();
}

}  // namespace wring
