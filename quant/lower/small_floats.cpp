#include "quant/lower/small_floats.h"

#include <string>

#include "core/files/fused_domain.h"
#include "core/files/onnx.h"
#include "core/graph/number_formats/small_floats.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// A quantizer's node, taken apart.
struct FloatRounding {
  std::string input;
  std::string output;
  Quantizer quantizer;
  const Tensor* constant;  // null for an activation
  std::string scale;
};

void write_fp8(const FloatRounding& from, Writer& writer, const Target& target) {
  const Quantizer& quantizer = from.quantizer;
  const std::string zero =
      writer.constant(from.input + "/zero_point", cast(quantizer.zero_point, DType::kFloat8));
  std::map<std::string, Attribute> axis;
  if (quantizer.scale.rank() > 0) axis["axis"] = quantizer.axis;
  const auto quantize = [&](const std::string& values) {
    return writer.node("QuantizeLinear", {values, from.scale, zero},
                       writer.fresh(from.input + "/codes"), axis);
  };
  const auto dequantize = [&](const std::string& codes, const std::string& output) {
    return writer.node("DequantizeLinear", {codes, from.scale, zero}, output, axis);
  };

  if (from.constant != nullptr && target.stores_float_weights) {
    const Tensor rounded = quantized_values(*from.constant, quantizer);
    dequantize(quantize(writer.constant(from.input + "/rounded", rounded)), from.output);
  } else if (from.constant != nullptr) {
    const Tensor codes = quantized_codes(*from.constant, quantizer);
    dequantize(writer.codes(from.input, codes, DType::kFloat8, false), from.output);
  } else if (target.quantizes_float_layers) {
    // Its optimizer takes any pair for one of integers. A one-input Sum on each side hides it.
    const std::string hidden =
        writer.node("Sum", {from.input}, writer.fresh(from.input + "/floats"));
    writer.node("Sum", {dequantize(quantize(hidden), writer.fresh(from.input + "/rounded"))},
                from.output);
  } else {
    dequantize(quantize(from.input), from.output);
  }
}

// No operator takes 8-bit floats as scales, so the blocks' scales are dequantized first.
void write_nvfp4(const FloatRounding& from, Writer& writer) {
  const int64_t axis = from.quantizer.axis;
  std::string codes;
  std::string scales;
  if (from.constant != nullptr) {
    const auto [elements, of_blocks] = nvfp4_codes(*from.constant / from.quantizer.scale, axis);
    codes = writer.codes(from.input, elements, DType::kFloat4, false);
    scales = writer.constant(from.input + "/block_scales", cast(of_blocks, DType::kFloat8));
  } else {
    codes = writer.fresh(from.input + "/codes");
    scales = writer.fresh(from.input + "/block_scales");
    writer.node({.name = writer.fresh(codes + "/" + kNvfp4QuantizeOp),
                 .op = kNvfp4QuantizeOp,
                 .inputs = {from.input, from.scale},
                 .outputs = {codes, scales},
                 .attributes = {{"axis", axis},
                                {"block_size", kNvfp4Block},
                                {"scale_type", dtype_to_onnx(DType::kFloat8)}},
                 .domain = kTensorRtDomain});
  }
  const std::string steps =
      writer.node("DequantizeLinear", {scales, from.scale}, writer.fresh(from.input + "/steps"));
  writer.node("DequantizeLinear", {codes, steps}, from.output,
              {{"axis", axis}, {"block_size", kNvfp4Block}});
}

}  // namespace

void write_small_floats(Node& quantizer, const GraphIndex& before, Writer& writer,
                        const Target& target) {
  FloatRounding from{quantizer.inputs[0], quantizer.outputs[0],
                     *find_quantizer(before, quantizer.outputs[0]),
                     before.constant(quantizer.inputs[0])};
  from.scale = writer.constant(from.input + "/scale", from.quantizer.scale);
  if (from.quantizer.format == kNvfp4) {
    write_nvfp4(from, writer);
  } else {
    write_fp8(from, writer, target);
  }
  quantizer.outputs.clear();
}

}  // namespace wring
