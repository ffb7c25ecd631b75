#pragma once

#include <functional>
#include <vector>

#include "core/text/json_part.h"
#include "core/text/token.h"

namespace wring {

using PieceVisitor = std::function<void(TextPiece)>;

// The `pre_tokenizer` of tokenizer.json, which splits text into the words that no token crosses,
// and spells them as the vocabulary does.
class PreTokenizer {
 public:
  // Throws InputError.
  explicit PreTokenizer(const JsonPart& part);

  // Neither `piece` nor any word is empty.
  void split(TextPiece piece, const PieceVisitor& visit) const { split_from(0, piece, visit); }

  using Step = std::function<void(TextPiece, const PieceVisitor&)>;

 private:
  void split_from(size_t step, TextPiece piece, const PieceVisitor& visit) const;

  std::vector<Step> steps_;
};

}  // namespace wring
