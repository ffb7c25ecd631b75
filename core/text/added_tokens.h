#pragma once

#include <bitset>
#include <string>
#include <vector>

#include "core/text/pre_tokenizer.h"
#include "core/text/token.h"

namespace wring {

// A token, such as <|im_start|>, that is found in text as it is written, and never merged.
struct AddedToken {
  std::string text;
  Token token = 0;
  bool takes_space_before = false;
  bool takes_space_after = false;
};

class AddedTokens {
 public:
  AddedTokens() = default;
  explicit AddedTokens(std::vector<AddedToken> tokens);

  // Goes through `piece` in order. It appends the tokens that it finds, the leftmost and then the
  // longest, and visits the stretches between them, none empty.
  void extract(TextPiece piece, Tokens& tokens, const PieceVisitor& visit) const;

 private:
  const AddedToken* longest_at_start(std::string_view text) const;

  std::vector<AddedToken> tokens_;  // by their text
  std::bitset<256> first_bytes_;
};

}  // namespace wring
