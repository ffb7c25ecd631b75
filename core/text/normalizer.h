#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/text/json_part.h"
#include "core/text/token.h"

namespace wring {

// The `normalizer` of tokenizer.json, which rewrites text before it is split.
class TextNormalizer {
 public:
  // Throws InputError.
  explicit TextNormalizer(const JsonPart& part);

  // Throws InputError if the text would grow beyond reason.
  std::string apply(TextPiece piece) const;

  // A step gives up, as apply() does, when its result passes `most_bytes`.
  using Step = std::function<std::string(TextPiece piece, size_t most_bytes)>;

 private:
  std::vector<Step> steps_;
};

}  // namespace wring
