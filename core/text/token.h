#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace wring {

using Token = int32_t;  // never negative
using Tokens = std::vector<Token>;

// Some tokenizers put a space before the whole text, and some before each piece of it.
enum class PieceStart : uint8_t {
  kOfText,
  kOfPiece,
  kContinued,  // the piece began in an earlier passage, and has had its space
};

// A stretch of valid UTF-8 on its way to becoming tokens.
struct TextPiece {
  std::string_view text;
  PieceStart start = PieceStart::kOfText;

  TextPiece part(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), begin == 0 ? start : PieceStart::kOfPiece};
  }
};

}  // namespace wring
