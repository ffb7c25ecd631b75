#include "quant/target.h"

#include <utility>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/files/file_format.h"

namespace wring {
namespace {

PackingRules integers_in_groups(bool has_packed_operators) {
  return {.types = {"int4_g128", "int4_g64", "int4_g32", "int4_g16", "uint4_g128", "uint4_g64",
                    "uint4_g32", "uint4_g16", "int8_g128", "int8_g64", "int8_g32", "int8_g16"},
          .best = {"int4_g32", "int4_g16", "int8_g128", "int8_g64", "int8_g32", "int8_g16"},
          .has_packed_operators = has_packed_operators};
}

Target onnxruntime_vnni() {
  return {.name = "onnxruntime-vnni",
          .runs_in_onnxruntime = true,
          .needs_vnni = true,
          .has_dynamic_activations = true,
          .stores_packed_weights = true,
          .stores_integer_bias = true,
          .rounds_inputs_of_fused_products = true,
          .fuses_output_quantizer = true,
          .quantizes_float_layers = true,
          .has_integer_lstm = true,
          .integer_ops = {"Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul",
                          "Sigmoid"},
          .number_types = {"int16", "fp8"},
          .packing = integers_in_groups(true)};
}

// 2 * 255 * 64 fits in 16 bits. Its depthwise kernels widen before they add, so cannot saturate.
Target onnxruntime() {
  Target target = onnxruntime_vnni();
  target.with_vnni = std::exchange(target.name, "onnxruntime");
  target.needs_vnni = false;
  target.weight_limit = 64;
  return target;
}

Target tensorrt() {
  return {.name = "tensorrt",
          .activation_type = DType::kInt8,
          .needs_symmetric_activations = true,
          .fewest_bits = 8,
          .stores_float_weights = true,
          .folds_scaled_codes = false,
          .four_bit_blocks = {.usual = 64, .allowed = {64, 128}},
          .eight_bit_blocks = {.allowed = {0}},
          .takes_ragged_blocks = false,
          .takes_blocked_filters = false,
          .table_types = {DType::kInt8},
          .needs_codes_dequantized = true,
          .has_integer_conv_transpose = true,
          .integer_ops = {"Add", "AveragePool", "Concat", "GlobalAveragePool", "Mul"},
          .number_types = {"fp8", "nvfp4"}};
}

Target openvino() {
  return {.name = "openvino",
          .weight_limit = 63,
          .depthwise_weight_limit = 63,
          .takes_ragged_blocks = false,
          .has_integer_conv_transpose = true,
          .conv_transpose_per_channel = true,
          .integer_ops = {"Add", "AveragePool", "Concat", "GlobalAveragePool", "Mul"},
          .number_types = {"fp8"},
          .packing = integers_in_groups(false)};
}

// oneDNN's primitives requantize their own output, so outputs get quantizers too.
Target onednn() {
  Target target = openvino();
  target.name = "onednn";
  target.fuses_output_quantizer = true;
  return target;
}

// Signed activations, since XNNPACK takes per-channel weights with nothing else.
Target arm() {
  return {.name = "arm",
          .activation_type = DType::kInt8,
          .stores_integer_bias = true,
          .rounds_inputs_of_fused_products = true,
          .fuses_output_quantizer = true,
          .quantizes_float_layers = true,
          .has_integer_conv_transpose = true,
          .integer_ops = onnxruntime().integer_ops,
          .number_types = {"int16"},
          .packing = integers_in_groups(true)};
}

// What Paddle's own quantizer does when it is given no back end.
Target paddle() {
  return {.name = "paddle",
          .loads_paddle_models = true,
          .activation_type = DType::kInt8,
          .needs_symmetric_activations = true,
          .folds_scaled_codes = false,
          .fuses_residual_add = false,
          .has_integer_conv_transpose = true,
          .conv_transpose_per_channel = true,
          .integer_ops = tensorrt().integer_ops};
}

// Paddle runs a convolution with a residual Add in integers only if it has the skip input's scale.
Target paddle_onednn() {
  Target target = paddle();
  target.name = "paddle-onednn";
  target.folds_paddle_weights = target.guesses_scale_axis = true;
  target.weight_limit = target.depthwise_weight_limit = onednn().weight_limit;
  target.fuses_residual_add = target.rounds_wherever_scaled = true;
  target.has_integer_conv_transpose = false;
  // A pool's input that has no scale is given its output's, which clips it.
  // A global one is written as a mean instead.
  target.always_integer_ops = {"AveragePool"};
  target.integer_ops.erase("GlobalAveragePool");
  return target;
}

Target paddle_tensorrt() {
  Target target = tensorrt();
  target.name = "paddle-tensorrt";
  target.loads_paddle_models = target.folds_paddle_weights = true;
  target.stores_float_weights = false;
  target.number_types.clear();
  target.needs_codes_dequantized = false;  // Paddle's passes come first
  return target;
}

Target llama_cpp() {
  return {
      .name = "llama.cpp",
      .file_format = &gguf_format(),
      .packing = {.types = {"iq2_xxs", "iq2_xs", "iq2_s", "q2_k", "iq3_xxs", "iq3_s", "q3_k",
                            "iq4_xs", "mxfp4", "q4_k", "iq4_nl", "q4_0", "q4_1", "q5_k", "q5_0",
                            "q5_1", "q6_k", "q8_0"},
                  .best = {"iq2_s", "iq3_s", "q4_k", "iq4_nl", "q5_k", "q5_0", "q6_k", "q8_0"}}};
}

// A budget keeps to the types that its kernels for experts take too.
Target vllm() {
  const std::vector<std::string> in_groups{"int4_g128", "int4_g64", "int4_g32",
                                           "int8_g128", "int8_g64", "int8_g32"};
  PackingRules rules{.types = in_groups,
                     .best = {"int4_g128", "int4_g64", "int4_g32", "int8"},
                     .for_budgets = in_groups,
                     .takes_tables = false,
                     .fuses_layers = true,
                     .rounds_activations = true};
  rules.types.insert(rules.types.end(), {"uint4_g128", "uint4_g64", "uint4_g32", "int4", "int8",
                                         "fp8", "fp8_tensor", "fp8_block", "nvfp4", "mxfp4"});
  return {.name = "vllm", .file_format = &hugging_face_format(), .packing = rules};
}

// The head is read for every token, so a finer one would slow a small model down.
Target onnxruntime_genai() {
  PackingRules rules = integers_in_groups(true);
  rules.fewest_bits_of_head = 4;
  return {.name = "onnxruntime-genai",
          .runs_in_onnxruntime = true,
          .file_format = &decoder_format(),
          .packing = rules};
}

const std::vector<Target>& targets() {
  static const std::vector<Target> kTargets{
      onnxruntime(), onnxruntime_vnni(), tensorrt(),      openvino(),        onednn(),
      arm(),         paddle(),           paddle_onednn(), paddle_tensorrt(), llama_cpp(),
      vllm(),        onnxruntime_genai()};
  return kTargets;
}

}  // namespace

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  for (const Target& target : targets()) names.push_back(target.name);
  return names;
}

const Target& find_target(const std::string& name) {
  for (const Target& target : targets()) {
    if (target.name == name) return target;
  }
  throw InputError("no target is called '{}'; {}", name, suggest(name, target_names()));
}

}  // namespace wring
