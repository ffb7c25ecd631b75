// Writes a Hugging Face folder that holds a Llama with seeded bfloat16 weights, a tokenizer of
// single bytes, and text.txt. It takes little memory at any size.
//   seeded_llama FOLDER LAYERS WIDTH FEED_FORWARD_WIDTH HEADS KEY_HEADS VOCABULARY
#include <bit>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "core/base/random.h"

namespace {

using Json = nlohmann::ordered_json;

struct Sizes {
  int64_t layers, width, feed_forward, heads, key_heads, vocabulary;
};

struct Weight {
  std::string name;
  int64_t rows;  // 0 for a norm's vector
  int64_t columns;
};

std::vector<Weight> list_weights(const Sizes& sizes) {
  const auto [layers, width, feed_forward, heads, key_heads, vocabulary] = sizes;
  std::vector<Weight> weights{{"model.embed_tokens", vocabulary, width},
                              {"model.norm", 0, width},
                              {"lm_head", vocabulary, width}};
  for (int64_t layer = 0; layer < layers; ++layer) {
    for (const auto& [name, rows, columns] :
         {Weight{"input_layernorm", 0, width}, Weight{"self_attn.q_proj", width, width},
          Weight{"self_attn.k_proj", width / heads * key_heads, width},
          Weight{"self_attn.v_proj", width / heads * key_heads, width},
          Weight{"self_attn.o_proj", width, width}, Weight{"post_attention_layernorm", 0, width},
          Weight{"mlp.gate_proj", feed_forward, width}, Weight{"mlp.up_proj", feed_forward, width},
          Weight{"mlp.down_proj", width, feed_forward}}) {
      weights.push_back({"model.layers." + std::to_string(layer) + "." + name, rows, columns});
    }
  }
  return weights;
}

// Nearly normal, with a deviation of 1: the sum of four uniform numbers.
float bell_shaped(uint64_t bits) {
  const uint64_t pairs = (bits & 0xFFFF0000FFFFU) + (bits >> 16U & 0xFFFF0000FFFFU);
  return (static_cast<float>(static_cast<int32_t>(pairs + (pairs >> 32U))) - 131070) / 37837;
}

// Activations stay near 1, and a norm makes some channels matter far more than others.
void write_values(const Weight& weight, uint64_t seed, std::ostream& file) {
  const float scale = 1 / std::sqrt(static_cast<float>(weight.columns));
  std::vector<uint16_t> row(weight.columns);
  for (int64_t number = 0; number < std::max<int64_t>(weight.rows, 1); ++number) {
    const uint64_t key = wring::random_bits(seed, number);
    for (size_t at = 0; at < row.size(); ++at) {
      const float drawn = bell_shaped(wring::random_bits(key, at));
      const float value = weight.rows > 0 ? drawn * scale : std::exp(drawn / 2) * 0.6F;
      row[at] = std::bit_cast<uint32_t>(value) >> 16U;
    }
    file.write(reinterpret_cast<const char*>(row.data()), 2 * weight.columns);
  }
}

void write_weights(const std::vector<Weight>& weights, std::ostream& file) {
  Json header;
  int64_t offset = 0;
  for (const auto& [name, rows, columns] : weights) {
    const int64_t end = offset + 2 * std::max<int64_t>(rows, 1) * columns;
    header[name + ".weight"] = {{"dtype", "BF16"},
                                {"shape", rows > 0 ? Json{rows, columns} : Json::array({columns})},
                                {"data_offsets", {std::exchange(offset, end), end}}};
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  file.write(reinterpret_cast<const char*>(&length), sizeof length) << text;
  for (size_t at = 0; at < weights.size(); ++at) write_values(weights[at], at, file);
}

Json make_config(const Sizes& sizes) {
  return {{"architectures", {"LlamaForCausalLM"}},
          {"model_type", "llama"},
          {"dtype", "bfloat16"},
          {"num_hidden_layers", sizes.layers},
          {"hidden_size", sizes.width},
          {"intermediate_size", sizes.feed_forward},
          {"num_attention_heads", sizes.heads},
          {"num_key_value_heads", sizes.key_heads},
          {"vocab_size", sizes.vocabulary},
          {"max_position_embeddings", 8192},
          {"rms_norm_eps", 1e-5},
          {"rope_theta", 500000.0},
          {"tie_word_embeddings", false},
          {"bos_token_id", 0},
          {"eos_token_id", 0}};
}

// GPT-2's letters for bytes: one that is no visible character stands for the next from U+0100.
Json make_tokenizer() {
  Json vocabulary;
  for (unsigned byte = 0, spare = 256; byte < 256; ++byte) {
    const bool is_visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    const char32_t letter = is_visible ? byte : spare++;
    vocabulary[std::filesystem::path(std::u32string{letter}).string()] = byte;
  }
  vocabulary["ZZ"] = 256;  // llama.cpp wants a merge
  const Json bytes{{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}};
  return {{"pre_tokenizer", bytes},
          {"decoder", bytes},
          {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", {"Z Z"}}}}};
}

// Words of a few letters, some far more common than others.
std::string make_text() {
  std::string text;
  for (uint64_t word = 0; word < 8000; ++word) {
    const uint64_t bits = wring::random_bits(1, word);
    uint64_t letters = wring::random_bits(2, bits % (uint64_t{2} << (bits >> 61U)));
    for (uint64_t left = 2 + letters % 6; left > 0; --left) text += 'a' + (letters /= 26) % 26;
    text += ' ';
  }
  return text;
}

}  // namespace

int main(int count, char** words) try {
  if (count != 8) throw std::invalid_argument("it takes a folder and six sizes");
  const std::filesystem::path folder = words[1];
  const auto size = [&](int at) { return std::stoll(words[at]); };
  const Sizes sizes{size(2), size(3), size(4), size(5), size(6), size(7)};
  std::filesystem::create_directories(folder);
  const auto open = [&](const char* name) {
    std::ofstream file(folder / name, std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    return file;
  };
  open("tokenizer.json") << make_tokenizer() << std::flush;
  open("text.txt") << make_text() << std::flush;
  std::ofstream weights = open("model.safetensors");
  write_weights(list_weights(sizes), weights);
  weights.close();
  open("config.json") << make_config(sizes) << std::flush;
  return 0;
} catch (const std::exception& error) {
  std::cerr << "seeded_llama: " << error.what() << '\n';
  return 1;
}
