#include <algorithm>

#include "core/base/error.h"
#include "core/files/huggingface/config.h"
#include "core/files/huggingface/quantized/schemes.h"

namespace wring::huggingface {
namespace {

using language::Architecture;

// Of Gemma 3 with images, whose weights for them wring leaves out.
Json config_of_text_part(const Json& whole) {
  Json text = member(whole, "text_config");
  text["model_type"] = "gemma3_text";
  text["architectures"] = Json::array({"Gemma3ForCausalLM"});
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype",
                          "transformers_version"}) {
    if (!member(whole, key).is_null()) text[key] = whole[key];
  }
  return text;
}

// Under each of its spellings that the config has, or else under the first.
void set_size(Json& config, std::initializer_list<const char*> spellings, int64_t size) {
  const auto is_used = [&](const char* key) { return config.contains(key); };
  if (std::ranges::none_of(spellings, is_used)) config[*spellings.begin()] = size;
  for (const char* key : spellings) {
    if (is_used(key)) config[key] = size;
  }
}

// Each block that stays is of the kind that its new place had.
void set_depth(Json& config, const Architecture& model) {
  const int64_t depth = std::ssize(model.blocks);
  set_size(config, {model.family == "gpt2" ? "n_layer" : "num_hidden_layers", "num_hidden_layers"},
           depth);
  for (const char* key : {"layer_types", "mlp_layer_types"}) {
    if (const Json& list = member(config, key); list.is_array() && std::ssize(list) > depth) {
      config[key] = Json(list.begin(), list.begin() + depth);
    }
  }
  if (member(config, "mlp_only_layers").is_array()) {
    std::erase_if(config["mlp_only_layers"].get_ref<Json::array_t&>(),
                  [&](const Json& block) { return block >= depth; });
  }
}

void set_sizes(Json& config, const Architecture& stated, const Architecture& model) {
  if (model.blocks.size() < stated.blocks.size()) set_depth(config, model);
  if (model.heads != stated.heads) {
    config["num_attention_heads"] = model.heads;
    config["num_key_value_heads"] = model.key_heads;
    config["head_dim"] = model.head_width;
  }
  if (model.inner_width != stated.inner_width) {
    config[model.family == "gpt2" ? "n_inner" : "intermediate_size"] = model.inner_width;
  }
  const bool is_mixtral = model.family == "mixtral";
  if (model.experts.width != stated.experts.width && !is_mixtral) {
    config["moe_intermediate_size"] = model.experts.width;
  }
  if (model.experts.count != stated.experts.count) {
    set_size(config,
             {is_mixtral ? "num_local_experts" : "num_experts", "num_experts", "num_local_experts"},
             model.experts.count);
  }
}

}  // namespace

Json config_for(const Architecture& model, const Json& source) {
  Json config = member(source, "model_type") == "gemma3" ? config_of_text_part(source) : source;
  config.erase("auto_map");  // the code that it names is not copied, and transformers has its own
  config.erase(kQuantizationKey);
  const Description stated = describe(config);
  set_sizes(config, stated.model, model);
  const bool is_tied = !model.has(language::Part::kHead);
  if (is_tied != stated.is_tied) config["tie_word_embeddings"] = is_tied;

  Architecture read = describe(config).model;
  if (is_tied) read.names.erase(language::Part::kHead);
  if (header_for(read) != header_for(model)) {
    throw InputError(
        "a {} config.json cannot describe this model; set `format: onnx` and `target: onnxruntime`",
        model.family);
  }
  return config;
}

}  // namespace wring::huggingface
