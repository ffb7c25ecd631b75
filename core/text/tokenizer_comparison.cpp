#include "core/text/tokenizer_comparison.h"

#include "core/text/tokenizer.h"

namespace wring {

bool tokenize_alike(const std::filesystem::path& first, const std::filesystem::path& second) {
  const auto tokens_by = [](const std::filesystem::path& file) {
    Tokens tokens;
    Tokenizer::load(file).encode({"A teacher's 1,024 tokens:\n\tif (déjà_vu) { return 语言; }"},
                                 tokens);
    return tokens;
  };
  return tokens_by(first) == tokens_by(second);
}

}  // namespace wring
