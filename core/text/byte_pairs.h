#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "core/text/json_part.h"
#include "core/text/token.h"

namespace wring {

// The `model` of tokenizer.json, of type BPE: a word starts as characters, and neighbours are
// merged in the order of a list. It remembers recent words, so threads may not share it.
class BytePairModel {
 public:
  // Throws InputError.
  explicit BytePairModel(const JsonPart& part);

  size_t vocabulary_size() const { return vocabulary_.size(); }
  std::optional<Token> find(std::string_view text) const;

  // Appends the tokens of `word`. A character that nothing can stand for is dropped.
  void encode(std::string_view word, Tokens& tokens);

 private:
  struct Merge {
    uint32_t rank;
    Token result;
  };
  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  template <typename Value>
  using ByText = std::unordered_map<std::string, Value, TextHash, std::equal_to<>>;

  void read_vocabulary(const JsonPart& part);
  void read_merges(const JsonPart& part);
  Token unknown_token() const;
  Tokens spell(std::string_view word) const;
  void merge(Tokens symbols, Tokens& tokens) const;

  ByText<Token> vocabulary_;
  std::unordered_map<uint64_t, Merge> merges_;         // by the two tokens
  std::array<std::optional<Token>, 256> byte_tokens_;  // with `byte_fallback`
  std::optional<std::string> unknown_;
  bool fuses_unknown_ = false;
  bool prefers_whole_words_ = false;
  ByText<Tokens> recent_words_;
};

}  // namespace wring
