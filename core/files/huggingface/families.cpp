// Each family of models, from its config.json. Keys and defaults are those of transformers.
#include <algorithm>
#include <cmath>

#include "core/base/text.h"
#include "core/files/huggingface/config.h"

namespace wring::huggingface {
namespace {

using language::Architecture;
using language::Block;
using language::Nonlinearity;
using language::Norm;
using enum language::Part;

// What a family takes for the keys that a config leaves out. Llama's are given here.
struct Defaults {
  int64_t vocabulary = 32000;
  int64_t width = 4096;
  int64_t inner_width = 11008;
  int64_t blocks = 32;
  int64_t heads = 32;
  int64_t key_heads = 0;   // 0 for as many as `heads`
  int64_t head_width = 0;  // 0 for `width` over `heads`
  int64_t context = 2048;
  double epsilon = 1e-6;
  std::string nonlinearity_key = "hidden_act";
  std::string nonlinearity = "silu";
};

Nonlinearity read_nonlinearity(const Config& config, const std::string& key,
                               const std::string& fallback) {
  const std::string name = config.text(key, fallback);
  if (name == "silu" || name == "swish") return Nonlinearity::kSilu;
  if (name == "gelu") return Nonlinearity::kGelu;
  if (name == "relu") return Nonlinearity::kRelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") {
    return Nonlinearity::kGeluTanh;
  }
  config.refuse(key, "has only silu, relu, gelu and its tanh forms");
}

// Llama's layout, without positions.
Architecture read_layout(const Config& config, const Defaults& usual) {
  Architecture model;
  model.names = {{kTable, "model.embed_tokens"},
                 {kLastNorm, "model.norm"},
                 {kHead, "lm_head"},
                 {kAttentionNorm, "model.layers.#.input_layernorm"},
                 {kQuery, "model.layers.#.self_attn.q_proj"},
                 {kKey, "model.layers.#.self_attn.k_proj"},
                 {kValue, "model.layers.#.self_attn.v_proj"},
                 {kOutput, "model.layers.#.self_attn.o_proj"},
                 {kFeedNorm, "model.layers.#.post_attention_layernorm"},
                 {kGate, "model.layers.#.mlp.gate_proj"},
                 {kUp, "model.layers.#.mlp.up_proj"},
                 {kDown, "model.layers.#.mlp.down_proj"}};
  model.vocabulary = config.count("vocab_size", usual.vocabulary);
  model.context = config.count("max_position_embeddings", usual.context);
  model.width = config.count("hidden_size", usual.width);
  model.inner_width = config.count("intermediate_size", usual.inner_width);
  model.heads = config.count("num_attention_heads", usual.heads);
  const bool shares_keys = usual.key_heads > 0 && !config.says_null("num_key_value_heads");
  model.key_heads =
      config.count("num_key_value_heads", shares_keys ? usual.key_heads : model.heads);
  model.head_width =
      config.count("head_dim", usual.head_width > 0 ? usual.head_width : model.width / model.heads,
                   1, language::kWidestHead);
  model.blocks.assign(config.count("num_hidden_layers", usual.blocks, 1, language::kMostBlocks),
                      {.score_scale = 1 / std::sqrt(model.head_width)});
  model.epsilon = config.positive("rms_norm_eps", usual.epsilon);
  model.nonlinearity = read_nonlinearity(config, usual.nonlinearity_key, usual.nonlinearity);
  return model;
}

// Version 4 says `rope_scaling`, and version 5 `rope_parameters`.
Config rope_section(const Config& config) {
  return config.section(config["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling");
}

Architecture read_like_llama(const Config& config, const Defaults& usual,
                             const RopeDefaults& rope = {}) {
  Architecture model = read_layout(config, usual);
  model.rope = read_rope(config, rope_section(config), model, rope);
  return model;
}

void read_attention_biases(const Config& config, Architecture& model) {
  if (config.flag("attention_bias", false)) model.biased.insert({kQuery, kKey, kValue, kOutput});
}

void add_head_norms(Architecture& model) {
  model.names[kQueryNorm] = "model.layers.#.self_attn.q_norm";
  model.names[kKeyNorm] = "model.layers.#.self_attn.k_norm";
}

// 0 for none.
int64_t read_window(const Config& config, int64_t fallback) {
  return config.says_null("sliding_window") ? 0 : config.count("sliding_window", fallback, 0);
}

int64_t read_qwen_window(const Config& config) {
  return config.flag("use_sliding_window", false) ? read_window(config, 4096) : 0;
}

// `layer_types` says which blocks have the window; without it, `usually_slides` does.
void place_windows(const Config& config, Architecture& model, int64_t window,
                   const std::function<bool(int64_t block)>& usually_slides) {
  const Json& types = config["layer_types"];
  if (!types.is_null() && (!types.is_array() || types.size() != model.blocks.size())) {
    config.fail("layer_types", "it must be a list with an entry for each layer");
  }
  for (int64_t at = 0; at < std::ssize(model.blocks); ++at) {
    const bool slides = types.is_null() ? usually_slides(at) : types[at] == "sliding_attention";
    if (!types.is_null() && !slides && types[at] != "full_attention") {
      config.refuse("layer_types", "has only full_attention and sliding_attention");
    }
    model.blocks[at].window = slides ? window : 0;
  }
}

void slide_everywhere(const Config& config, Architecture& model, int64_t window) {
  place_windows(config, model, window, [](int64_t /*block*/) { return true; });
  if (std::ranges::count(model.blocks, window, &Block::window) != std::ssize(model.blocks)) {
    config.refuse("layer_types", "gives all of this family's layers the same window");
  }
}

void slide_as_qwen(const Config& config, Architecture& model) {
  const int64_t first = config.count("max_window_layers", 28, 0);
  place_windows(config, model, read_qwen_window(config), [&](int64_t at) { return at >= first; });
}

int64_t count_experts(const Config& config, int64_t fallback) {
  return config.count(config.has("num_experts") ? "num_experts" : "num_local_experts", fallback);
}

double read_cap(const Config& config, const std::string& key, double fallback) {
  return config.says_null(key) ? 0 : config.positive(key, fallback);
}

Architecture llama(const Config& config) {
  Architecture model = read_like_llama(config, {});
  read_attention_biases(config, model);
  if (config.flag("mlp_bias", false)) model.biased.insert({kGate, kUp, kDown});
  return model;
}

Architecture mistral(const Config& config) {
  Architecture model =
      read_like_llama(config, {.inner_width = 14336, .key_heads = 8, .context = 131072});
  slide_everywhere(config, model, read_window(config, 4096));
  return model;
}

Architecture mixtral(const Config& config) {
  Architecture model = read_like_llama(
      config, {.inner_width = 14336, .key_heads = 8, .context = 131072, .epsilon = 1e-5},
      {.theta = 1e6});
  slide_everywhere(config, model, read_window(config, 0));
  model.names[kRouter] = "model.layers.#.block_sparse_moe.gate";
  model.names[kExpertGate] = "model.layers.#.block_sparse_moe.experts.%.w1";
  model.names[kExpertUp] = "model.layers.#.block_sparse_moe.experts.%.w3";
  model.names[kExpertDown] = "model.layers.#.block_sparse_moe.experts.%.w2";
  model.experts = {count_experts(config, 8), config.count("num_experts_per_tok", 2),
                   model.inner_width};
  for (Block& block : model.blocks) block.has_experts = true;
  return model;
}

Architecture qwen2(const Config& config) {
  Architecture model = read_like_llama(
      config, {.vocabulary = 151936, .inner_width = 22016, .key_heads = 32, .context = 32768});
  model.biased = {kQuery, kKey, kValue};
  slide_as_qwen(config, model);
  return model;
}

Architecture qwen3(const Config& config) {
  const Defaults usual{151936, 4096, 22016, 32, 32, 32, 128, 32768};
  Architecture model = read_like_llama(config, usual);
  read_attention_biases(config, model);
  add_head_norms(model);
  slide_as_qwen(config, model);
  return model;
}

Architecture qwen3_moe(const Config& config) {
  const Defaults usual{151936, 2048, 6144, 24, 32, 4, 0, 32768};
  Architecture model = read_like_llama(config, usual);
  read_attention_biases(config, model);
  add_head_norms(model);
  slide_everywhere(config, model, read_qwen_window(config));
  model.names[kRouter] = "model.layers.#.mlp.gate";
  model.names[kExpertGate] = "model.layers.#.mlp.experts.%.gate_proj";
  model.names[kExpertUp] = "model.layers.#.mlp.experts.%.up_proj";
  model.names[kExpertDown] = "model.layers.#.mlp.experts.%.down_proj";
  model.experts = {count_experts(config, 128), config.count("num_experts_per_tok", 8),
                   config.count("moe_intermediate_size", 768),
                   config.flag("norm_topk_prob", false)};
  const int64_t step = config.count("decoder_sparse_step", 1);
  const Json& dense = config["mlp_only_layers"];
  for (int64_t at = 0; at < std::ssize(model.blocks); ++at) {
    model.blocks[at].has_experts =
        (at + 1) % step == 0 && std::find(dense.begin(), dense.end(), at) == dense.end();
  }
  return model;
}

// Every block has the window but each `period`th.
Architecture read_like_gemma(const Config& config, int64_t vocabulary, int64_t context,
                             int64_t period) {
  Architecture model = read_layout(config, {vocabulary, 2304, 9216, 26, 8, 4, 256, context, 1e-6,
                                            "hidden_activation", "gelu_pytorch_tanh"});
  model.names[kAfterAttentionNorm] = "model.layers.#.post_attention_layernorm";
  model.names[kFeedNorm] = "model.layers.#.pre_feedforward_layernorm";
  model.names[kAfterFeedNorm] = "model.layers.#.post_feedforward_layernorm";
  model.norm = Norm::kRmsPlusOne;
  model.scales_table = true;
  read_attention_biases(config, model);
  place_windows(config, model, read_window(config, 4096),
                [&](int64_t at) { return (at + 1) % period != 0; });
  const double scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256));
  for (Block& block : model.blocks) block.score_scale = scale;
  return model;
}

Architecture gemma2(const Config& config) {
  Architecture model = read_like_gemma(config, 256000, 8192, 2);
  model.rope = read_rope(config, rope_section(config), model, {});
  model.score_cap = read_cap(config, "attn_logit_softcapping", 50);
  model.logit_cap = read_cap(config, "final_logit_softcapping", 30);
  return model;
}

Architecture gemma3(const Config& config) {
  Architecture model =
      read_like_gemma(config, 262208, 131072, config.count("sliding_window_pattern", 6));
  add_head_norms(model);
  const Config by_type = config.section("rope_parameters");
  for (const std::string& key : by_type.keys()) {
    if (key == "full_attention" || key == "sliding_attention") continue;
    by_type.fail(key, "this family has its keys under `full_attention` and `sliding_attention`");
  }
  const Config full = config["rope_scaling"].empty() ? by_type.section("full_attention")
                                                     : config.section("rope_scaling");
  const double theta = by_type.section("full_attention").positive("rope_theta", 1e6);
  model.rope = read_rope(config, full, model, {.theta = theta});
  model.window_rope = read_rope(config, by_type.section("sliding_attention"), model,
                                {.theta_key = "rope_local_base_freq"});
  if (config.has("attn_logit_softcapping")) {
    config.refuse("attn_logit_softcapping", "caps no scores in this family");
  }
  model.logit_cap = read_cap(config, "final_logit_softcapping", 0);
  return model;
}

Architecture phi3(const Config& config) {
  Architecture model = read_like_llama(
      config,
      {.vocabulary = 32064, .width = 3072, .inner_width = 8192, .context = 4096, .epsilon = 1e-5},
      {.is_phi3 = true});
  for (const auto part : {kQuery, kKey, kValue, kGate, kUp}) model.names.erase(part);
  model.names[kQueryKeyValue] = "model.layers.#.self_attn.qkv_proj";
  model.names[kGateUp] = "model.layers.#.mlp.gate_up_proj";
  slide_everywhere(config, model, read_window(config, 0));
  return model;
}

Architecture gpt2(const Config& config) {
  Architecture model;
  model.names = {{kTable, "transformer.wte"},
                 {kPositions, "transformer.wpe"},
                 {kLastNorm, "transformer.ln_f"},
                 {kHead, "lm_head"},
                 {kAttentionNorm, "transformer.h.#.ln_1"},
                 {kQueryKeyValue, "transformer.h.#.attn.c_attn"},
                 {kOutput, "transformer.h.#.attn.c_proj"},
                 {kFeedNorm, "transformer.h.#.ln_2"},
                 {kUp, "transformer.h.#.mlp.c_fc"},
                 {kDown, "transformer.h.#.mlp.c_proj"}};
  model.biased = {kLastNorm, kAttentionNorm, kQueryKeyValue, kOutput, kFeedNorm, kUp, kDown};
  model.stores_inputs_first = true;
  model.vocabulary = config.count("vocab_size", 50257);
  model.context = config.count("max_position_embeddings", config.count("n_positions", 1024));
  model.width = config.count("hidden_size", config.count("n_embd", 768));
  model.inner_width = config.count("n_inner", 4 * model.width);
  model.key_heads = model.heads = config.count("num_attention_heads", config.count("n_head", 12));
  if (model.width % model.heads != 0) config.fail("n_head", "it must divide `n_embd`");
  model.head_width = model.width / model.heads;
  model.blocks.resize(
      config.count("num_hidden_layers", config.count("n_layer", 12), 1, language::kMostBlocks));
  const double scale =
      config.flag("scale_attn_weights", true) ? 1 / std::sqrt(model.head_width) : 1;
  const bool falls = config.flag("scale_attn_by_inverse_layer_idx", false);
  for (size_t at = 0; at < model.blocks.size(); ++at) {
    model.blocks[at].score_scale = scale / static_cast<double>(falls ? at + 1 : 1);
  }
  model.norm = Norm::kLayer;
  model.epsilon = config.positive("layer_norm_epsilon", 1e-5);
  model.nonlinearity = read_nonlinearity(config, "activation_function", "gelu_new");
  return model;
}

struct Family {
  std::string type;
  std::string predictor;  // transformers' class that gives logits
  Architecture (*read)(const Config& config);
  bool is_usually_tied = false;
};

const Family& find_family(const Config& config) {
  static const std::vector<Family> kFamilies{
      {"gemma2", "Gemma2ForCausalLM", gemma2, true},
      {"gemma3_text", "Gemma3ForCausalLM", gemma3, true},
      {"gpt2", "GPT2LMHeadModel", gpt2, true},
      {"llama", "LlamaForCausalLM", llama},
      {"mistral", "MistralForCausalLM", mistral},
      {"mixtral", "MixtralForCausalLM", mixtral},
      {"phi3", "Phi3ForCausalLM", phi3},
      {"qwen2", "Qwen2ForCausalLM", qwen2},
      {"qwen3", "Qwen3ForCausalLM", qwen3},
      {"qwen3_moe", "Qwen3MoeForCausalLM", qwen3_moe},
  };
  const std::string type = config.text("model_type");
  std::vector<std::string> types;
  for (const Family& family : kFamilies) {
    if (family.type == (type == "gemma3" ? "gemma3_text" : type)) return family;
    types.push_back(family.type);
  }
  config.refuse("model_type", "reads folders of only these language models: " + join(types));
}

// The keys, of any family, that would change what the model computes.
void refuse_other_arithmetic(const Config& config, const Family& family) {
  for (const char* key :
       {"add_cross_attention", "rope_interleaved", "use_bidirectional_attention"}) {
    if (config.flag(key, false)) config.refuse(key, "has no such attention");
  }
  if (!config.flag("is_causal", true)) config.refuse("is_causal", "has no such attention");
  for (const char* key : {"per_layer_config", "pruned_heads"}) {
    if (!config[key].empty()) config.refuse(key, "gives all layers the same sizes");
  }
  const std::string own_code = config.section("auto_map").text("AutoModelForCausalLM", "");
  if (!own_code.empty() && !own_code.ends_with("." + family.predictor)) {
    config.refuse("auto_map", "does not run a model's own code");
  }
}

}  // namespace

Description describe(const Json& config) {
  const Config whole(config);
  const Family& family = find_family(whole);
  // Of Gemma 3 with images, the part that reads text.
  const Config text = whole["model_type"] == "gemma3" ? whole.section("text_config") : whole;
  for (const Config& keys : {whole, text}) refuse_other_arithmetic(keys, family);
  Description described{family.read(text),
                        whole.flag("tie_word_embeddings", family.is_usually_tied)};
  described.model.family = family.type;
  return described;
}

}  // namespace wring::huggingface
