#include "core/files/gguf/architectures.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/tensor/layout.h"

namespace wring::gguf {
namespace {

using language::Part;

bool is_transposed(const language::Architecture& model, const language::Weight& weight) {
  return model.stores_inputs_first && is_in_blocks(weight.part) && weight.shape.size() == 2;
}

// Swaps the two axes that a head's rows make, the first of which has `outer` entries.
Tensor with_rows_reordered(const Tensor& values, int64_t head_width, int64_t outer) {
  const Tensor heads = reshape(values, {values.dim(0) / head_width, outer, head_width / outer, -1});
  return reshape(row_major(swap_axes(heads, 1, 2)), values.shape());
}

Tensor change_layout(const language::Architecture& model, const language::Weight& weight,
                     const Tensor& values, int64_t outer_rows) {
  const bool is_turned_by_rope = weight.part == Part::kQuery || weight.part == Part::kKey;
  if (is_turned_by_rope && dialect_of(model).pairs_neighbours) {
    return with_rows_reordered(values, model.head_width, outer_rows);
  }
  const bool is_packed = !is_floating(values.dtype());
  return is_transposed(model, weight) && !is_packed ? row_major(swap_axes(values, 0, 1)) : values;
}

}  // namespace

const std::vector<Dialect>& dialects() {
  using enum language::Rope::Scaling;
  static const std::vector<Dialect> kDialects{
      {.name = "gemma2",
       .families = {"gemma2"},
       .has_own_head_width = true,
       .is_always_tied = true,
       .window_period = 2,
       .blocks_of_largest = 46},
      {.name = "gemma3",
       .families = {"gemma3_text"},
       .has_own_head_width = true,
       .window_period = 6,
       .blocks_of_largest = 62},
      {.name = "gpt2", .families = {"gpt2"}},
      {.name = "llama",
       .families = {"llama", "mistral", "mixtral"},
       .pairs_neighbours = true,
       .has_own_head_width = true,
       .may_have_biases = true,
       .tables = {kDivided, kLong}},
      {.name = "phi3", .families = {"phi3"}, .tables = {kLong}},
      {.name = "qwen2", .families = {"qwen2"}},
      {.name = "qwen3", .families = {"qwen3"}, .has_own_head_width = true},
      {.name = "qwen3moe", .families = {"qwen3_moe"}, .has_own_head_width = true},
  };
  return kDialects;
}

const Dialect& dialect_of(const language::Architecture& model) {
  for (const Dialect& dialect : dialects()) {
    if (std::ranges::count(dialect.families, model.family) > 0) return dialect;
  }
  throw InputError("wring cannot write a {} model as GGUF; write ONNX instead", model.family);
}

std::string tensor_name(const language::Weight& weight) {
  using enum Part;
  static const std::map<Part, std::string> kNames{
      {kTable, "token_embd"},
      {kPositions, "position_embd"},
      {kLastNorm, "output_norm"},
      {kHead, "output"},
      {kAttentionNorm, "blk.#.attn_norm"},
      {kQuery, "blk.#.attn_q"},
      {kKey, "blk.#.attn_k"},
      {kValue, "blk.#.attn_v"},
      {kQueryKeyValue, "blk.#.attn_qkv"},
      {kQueryNorm, "blk.#.attn_q_norm"},
      {kKeyNorm, "blk.#.attn_k_norm"},
      {kOutput, "blk.#.attn_output"},
      {kAfterAttentionNorm, "blk.#.post_attention_norm"},
      {kFeedNorm, "blk.#.ffn_norm"},
      {kAfterFeedNorm, "blk.#.post_ffw_norm"},
      {kGate, "blk.#.ffn_gate"},
      {kUp, "blk.#.ffn_up"},
      {kGateUp, "blk.#.ffn_up"},
      {kDown, "blk.#.ffn_down"},
      {kRouter, "blk.#.ffn_gate_inp"},
      {kExpertGate, "blk.#.ffn_gate_exps"},
      {kExpertUp, "blk.#.ffn_up_exps"},
      {kExpertDown, "blk.#.ffn_down_exps"},
  };
  return language::numbered(kNames.at(weight.part), weight.block) +
         (weight.is_bias ? ".bias" : ".weight");
}

Shape stored_shape(const language::Architecture& model, const language::Weight& weight) {
  Shape shape = weight.shape;
  if (is_transposed(model, weight)) std::ranges::reverse(shape);
  if (is_of_expert(weight.part)) shape.insert(shape.begin(), model.experts.count);
  return shape;
}

Tensor to_stored_layout(const language::Architecture& model, const language::Weight& weight,
                        const Tensor& values) {
  return change_layout(model, weight, values, 2);
}

Tensor from_stored_layout(const language::Architecture& model, const language::Weight& weight,
                          const Tensor& values) {
  return change_layout(model, weight, values, model.head_width / 2);
}

}  // namespace wring::gguf
