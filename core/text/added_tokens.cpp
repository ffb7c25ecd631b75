#include "core/text/added_tokens.h"

#include <algorithm>
#include <span>

#include "core/text/unicode.h"

namespace wring {

AddedTokens::AddedTokens(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.text.empty(); });
  std::ranges::stable_sort(tokens_, {}, &AddedToken::text);
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<uint8_t>(token.text[0]));
}

const AddedToken* AddedTokens::longest_at_start(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return nullptr;
  const AddedToken* longest = nullptr;
  std::span<const AddedToken> alike = tokens_;  // those that start as `text` does, so far
  for (size_t at = 0; at < text.size() && !alike.empty(); ++at) {
    const auto byte_of = [at](const AddedToken& token) -> int {
      return at < token.text.size() ? static_cast<uint8_t>(token.text[at]) : -1;
    };
    alike = std::ranges::equal_range(alike, int{static_cast<uint8_t>(text[at])}, {}, byte_of);
    if (!alike.empty() && alike[0].text.size() == at + 1) longest = alike.data();
  }
  return longest;
}

void AddedTokens::extract(TextPiece piece, Tokens& tokens, const PieceVisitor& visit) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  size_t end_of_space = 0;  // so that a run of tokens that are spaces is measured once
  for (size_t at = 0; at < text.size();) {
    const AddedToken* found = longest_at_start(text.substr(at));
    if (found == nullptr) {
      ++at;
      continue;
    }
    // As in `tokenizers`, a token is found even in the spaces that the last one took.
    size_t start = std::max(at, done);
    if (found->takes_space_before) start -= trailing_space_length(text.substr(done, start - done));
    if (start > done) visit(piece.part(done, start));
    tokens.push_back(found->token);
    done = at += found->text.size();
    if (!found->takes_space_after) continue;
    if (end_of_space < at) end_of_space = at + leading_space_length(text.substr(at));
    done = end_of_space;
  }
  if (done < text.size()) visit(piece.part(done, text.size()));
}

}  // namespace wring
