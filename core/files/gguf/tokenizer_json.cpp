// The reverse of vocabulary.cpp: a GGUF file's tokenizer, as tokenizer.json would give it.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_set>

#include "core/base/error.h"
#include "core/files/gguf/splitting.h"
#include "core/files/gguf/vocabulary.h"

namespace wring::gguf {
namespace {

using huggingface::Json;

class TokenizerKeys {
 public:
  explicit TokenizerKeys(const Metadata& keys) : keys_(keys) {}

  // A key that is absent has no items, and no value of any type.
  const Value& operator[](const std::string& name) const {
    static const Value kAbsent = Value::list(std::vector<float>());
    const auto found = keys_.find("tokenizer.ggml." + name);
    return found == keys_.end() ? kAbsent : found->second;
  }

  bool flag(const std::string& name, bool usual) const {
    return (*this)[name].type == ValueType::kBool ? (*this)[name] != Value::flag(false) : usual;
  }

  // One for each token, with zeros where the file has none.
  std::vector<double> by_token(const std::string& name, size_t tokens) const {
    std::vector<double> numbers;
    for (const Value& item : (*this)[name].items()) numbers.push_back(item.as_number().value_or(0));
    numbers.resize(tokens);
    return numbers;
  }

  std::vector<TokenType> types(size_t tokens) const {
    std::vector<TokenType> all;
    for (const double number : by_token("token_type", tokens)) {
      const bool is_known = number >= int{kNormal} && number <= int{kByte};
      all.push_back(is_known ? static_cast<TokenType>(static_cast<int>(number)) : kNormal);
    }
    return all;
  }

  std::vector<std::string> texts(const std::string& name) const {
    std::vector<std::string> all;
    for (const Value& item : (*this)[name].items()) all.push_back(item.as_text().value_or(""));
    return all;
  }

 private:
  const Metadata& keys_;
};

// llama.cpp joins any two pieces that make a token, by that token's score.
Json merges_by_score(const std::vector<std::string>& tokens, const std::vector<double>& scores,
                     const std::vector<TokenType>& types) {
  constexpr size_t kLongestPiece = 256;
  std::vector<size_t> order(tokens.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](size_t id) {
    return types[id] != kNormal || tokens[id].size() > kLongestPiece || std::isnan(scores[id]);
  });
  std::ranges::stable_sort(order, std::greater(), [&](size_t id) { return scores[id]; });
  const std::unordered_set<std::string_view> known(tokens.begin(), tokens.end());
  Json merges = Json::array();
  for (const size_t id : order) {
    const std::string_view token = tokens[id];
    for (size_t cut = 1; cut < token.size(); ++cut) {
      if (!known.contains(token.substr(0, cut)) || !known.contains(token.substr(cut))) continue;
      merges.push_back(Json::array({token.substr(0, cut), token.substr(cut)}));
    }
  }
  return merges;
}

// `role` is "bos" or "eos". Where a file does not say, llama.cpp adds the first for two tokenizers.
std::optional<int64_t> framing_token(const TokenizerKeys& keys, const std::string& role,
                                     int64_t tokens) {
  const bool is_usual =
      role == "bos" && (keys["model"].as_text() == "llama" || keys["pre"].as_text() == "llama-bpe");
  const double id = keys[role + "_token_id"].as_number().value_or(-1);
  if (!keys.flag("add_" + role + "_token", is_usual) || !(id >= 0 && id < tokens))
    return std::nullopt;
  return static_cast<int64_t>(id);
}

Json framing_of(const TokenizerKeys& keys, int64_t tokens) {
  Json framing{{"type", "TemplateProcessing"}, {"special_tokens", Json::object()}};
  const auto add = [&](const std::string& role) {
    const std::optional<int64_t> id = framing_token(keys, role, tokens);
    if (!id) return;
    framing["single"].push_back({{"SpecialToken", {{"id", role}}}});
    framing["special_tokens"][role]["ids"].push_back(static_cast<size_t>(*id));
  };
  add("bos");
  framing["single"].push_back({{"Sequence", {{"id", "A"}}}});
  add("eos");
  return framing;
}

}  // namespace

std::optional<int64_t> opening_token(const Metadata& metadata, int64_t tokens) {
  return framing_token(TokenizerKeys(metadata), "bos", tokens);
}

std::string tokenizer_json(const Metadata& metadata) {
  const TokenizerKeys keys(metadata);
  const std::string kind = keys["model"].as_text().value_or("");
  if (kind != "gpt2" && kind != "llama") {
    throw InputError("wring has no tokenizer of the kind '{}'; start from the Hugging Face folder",
                     kind);
  }
  const Splitting splitting{kind == "gpt2", keys["pre"].as_text().value_or("gpt-2"),
                            keys.flag("add_space_prefix", kind == "llama")};
  const std::vector<std::string> tokens = keys.texts("tokens");
  const std::vector<TokenType> types = keys.types(tokens.size());
  Json tokenizer = stages_of(splitting);
  Json& model = tokenizer["model"];
  model["merges"] = splitting.is_byte_level
                        ? Json(keys.texts("merges"))
                        : merges_by_score(tokens, keys.by_token("scores", tokens.size()), types);
  Json added = Json::array();
  for (size_t id = 0; id < tokens.size(); ++id) {
    model["vocab"][tokens[id]] = id;
    if (types[id] == kUnknown) model["unk_token"] = tokens[id];
    if (types[id] == kUnknown || types[id] == kControl || types[id] == kUserDefined) {
      added.push_back({{"content", tokens[id]}, {"normalized", false}});
    }
  }
  tokenizer["added_tokens"] = std::move(added);
  tokenizer["post_processor"] = framing_of(keys, std::ssize(tokens));
  return tokenizer.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace wring::gguf
