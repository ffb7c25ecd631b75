#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "core/tensor/dtype.h"

namespace wring {

struct FileFormat;

// The blocks that weights of one width may have, if they alone are quantized.
struct BlockSizes {
  int64_t usual = 0;  // 0 is one scale for each output channel
  // What ONNX Runtime's MatMulNBits takes.
  std::set<int64_t> allowed{0, 16, 32, 64, 128, 256};
};

// Which of a language model's matrices a runtime takes packed, and how.
struct PackingRules {
  // Rows of packed_formats().
  std::vector<std::string> types;
  std::vector<std::string> best;         // for their size, from the smallest
  std::vector<std::string> for_budgets;  // that may be mixed at will; all, if empty

  bool takes_tables = true;  // and the head
  // Unless an override says otherwise. An error in the head reaches the logits undiluted.
  double fewest_bits_of_head = 6;
  // Layers that read one input are run as one, and so are a block's experts.
  bool fuses_layers = false;
  bool rounds_activations = false;    // as the file says
  bool has_packed_operators = false;  // in ONNX: MatMulNBits and GatherBlockQuantized
};

// What a deployment runtime demands of a quantized model, to run it right and in integers.
struct Target {
  std::string name;
  bool runs_in_onnxruntime = false;  // on x86, so that wring can measure the result there
  bool needs_vnni = false;           // or else its kernels saturate
  std::string with_vnni;             // the target that is the same but for that, if there is one

  bool loads_paddle_models = false;  // whose operators ignore zero points
  // Passes take over Paddle's dequantize_linear of a constant, and know only the usual layers.
  bool folds_paddle_weights = false;
  bool guesses_scale_axis = false;  // in those passes, which is wrong for a square matrix

  DType activation_type = DType::kUInt8;
  bool needs_symmetric_activations = false;  // and a zero point of 0
  bool has_dynamic_activations = false;      // ranged at inference time
  int fewest_bits = 2;

  // The largest weight code. Without VNNI, x86 adds pairs of products in 16 bits, and saturates
  // unless weights keep to half their range.
  int64_t weight_limit = 127;
  int64_t depthwise_weight_limit = 127;

  bool stores_float_weights = false;   // behind Q and DQ; otherwise integers behind DQ
  bool stores_packed_weights = false;  // four bits or fewer as int4
  bool stores_integer_bias = false;
  // It takes any weight as int8 codes behind Cast and Mul, or behind Transpose.
  bool folds_scaled_codes = true;
  // It fuses a product with weights that alone are quantized, and rounds its input to 8 bits.
  bool rounds_inputs_of_fused_products = false;

  BlockSizes four_bit_blocks{.usual = 32};
  BlockSizes eight_bit_blocks;
  bool takes_ragged_blocks = true;    // a last block that is not full
  bool takes_blocked_filters = true;  // whose scales have more than two axes
  std::set<DType> table_types{DType::kInt8, DType::kUInt8, DType::kInt16};  // of a table's codes
  // Only DequantizeLinear may read a constant of codes: no Gather, Transpose or Cast.
  bool needs_codes_dequantized = false;

  // A convolution runs in integers only if its output is quantized too. Otherwise outputs stay
  // float, and a residual Add that it can fuse has only its skip input quantized.
  bool fuses_output_quantizer = false;
  bool fuses_residual_add = true;
  // Its passes keep only the scales. A convolution whose result has one rounds that for every
  // reader, and a pool rounds its result by its input's.
  bool rounds_wherever_scaled = false;
  // It would quantize a float layer by itself, on finding quantizers on both sides.
  bool quantizes_float_layers = false;

  bool has_integer_lstm = false;  // DynamicQuantizeLSTM
  bool has_integer_conv_transpose = false;
  bool conv_transpose_per_channel = false;
  // Operators without weights that it can run in integers.
  std::set<std::string> integer_ops;
  // Those of them that it does whether their inputs have quantizers or not.
  std::set<std::string> always_integer_ops;

  // The values of `quantize`'s `type` that it takes, beside int8.
  std::set<std::string> number_types;

  // For a runtime of language models: the one format that it loads. Its steps always pack weights;
  // another target's do so only for a budget or a type that is given.
  const FileFormat* file_format = nullptr;
  PackingRules packing;

  bool takes_packed_weights() const { return file_format != nullptr; }

  const BlockSizes& blocks_at(int bits) const {
    return bits == 4 ? four_bit_blocks : eight_bit_blocks;
  }
};

std::vector<std::string> target_names();

// `name` is one of target_names().
const Target& find_target(const std::string& name);

}  // namespace wring
