#pragma once

#include <filesystem>
#include <string_view>

#include "core/text/added_tokens.h"
#include "core/text/byte_pairs.h"
#include "core/text/normalizer.h"
#include "core/text/pre_tokenizer.h"

namespace wring {

// No added token is longer.
inline constexpr size_t kMostAddedTokenBytes = 256;

// Turns text into the tokens that Hugging Face's `tokenizers` gives for the same tokenizer.json.
// Threads may not share it.
class Tokenizer {
 public:
  // These throw InputError for a damaged file, and for anything in it that wring would not honour.
  static Tokenizer load(const std::filesystem::path& file);
  static Tokenizer parse(std::string_view json);

  // What the model expects at the start and the end of a sequence, which encode() does not add.
  const Tokens& opening() const { return opening_; }
  const Tokens& closing() const { return closing_; }

  // Appends the tokens of `piece`. It takes memory in proportion to it; see TokenStream.
  void encode(TextPiece piece, Tokens& tokens);

 private:
  explicit Tokenizer(const JsonPart& file);
  void read_added_tokens(const JsonPart& list);
  void read_template(const JsonPart& part);

  BytePairModel model_;
  TextNormalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  AddedTokens in_raw_text_;
  AddedTokens in_normalized_text_;
  Tokens opening_;
  Tokens closing_;
};

}  // namespace wring
