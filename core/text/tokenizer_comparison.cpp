#include "core/text/tokenizer_comparison.h"

#include "core/text/tokenizer.h"

namespace wring {

bool tokenize_alike(std::string_view first, std::string_view second) {
  const auto tokens_by = [](std::string_view json) {
    Tokens tokens;
    Tokenizer::parse(json).encode({"A teacher's 1,024 tokens:\n\tif (déjà_vu) { return 语言; }"},
                                  tokens);
    return tokens;
  };
  return tokens_by(first) == tokens_by(second);
}

}  // namespace wring
