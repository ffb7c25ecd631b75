#include "core/text/token_stream.h"

#include <algorithm>

#include "core/text/unicode.h"

namespace wring {
namespace {

// What is looked at on each side of a cut.
constexpr size_t kBytesAroundCut = kMostAddedTokenBytes;
constexpr int kMostCutsTried = 256;

bool is_blank_byte(char byte) { return byte == ' ' || byte == '\n' || byte == '\t'; }

}  // namespace

TokenStream::TokenStream(Tokenizer& tokenizer, std::function<void(const Tokens&)> take,
                         size_t passage_bytes)
    : tokenizer_(tokenizer),
      take_(std::move(take)),
      shortest_(std::max(passage_bytes, kBytesAroundCut)),
      longest_(16 * shortest_) {}

void TokenStream::add(std::string_view part) {
  const size_t full = longest_ + kBytesAroundCut + 1;
  while (!part.empty()) {
    const size_t count = std::min(part.size(), full - waiting_.size());
    waiting_ += part.substr(0, count);
    part.remove_prefix(count);
    if (waiting_.size() == full) pass_on(find_cut());
  }
}

void TokenStream::finish() { pass_on(waiting_.size()); }

size_t TokenStream::find_cut() {
  int tried = 0;
  for (size_t at = shortest_; at < longest_ && tried < kMostCutsTried; ++at) {
    if (is_blank_byte(waiting_[at - 1]) == is_blank_byte(waiting_[at])) continue;
    if (is_clean_cut(at)) return at;
    ++tried;
  }
  return start_of_character(waiting_, longest_);
}

bool TokenStream::is_clean_cut(size_t at) {
  const size_t begin = start_of_character(waiting_, at - kBytesAroundCut);
  const size_t end = start_of_character(waiting_, at + kBytesAroundCut);
  const auto encode = [&](size_t from, size_t to, Tokens& tokens) {
    const std::string_view text = std::string_view(waiting_).substr(from, to - from);
    tokenizer_.encode({text, PieceStart::kContinued}, tokens);
  };
  Tokens whole;
  Tokens cut;
  encode(begin, end, whole);
  encode(begin, at, cut);
  encode(at, end, cut);
  return cut == whole;
}

void TokenStream::pass_on(size_t bytes) {
  Tokens tokens;
  tokenizer_.encode({std::string_view(waiting_).substr(0, bytes), start_}, tokens);
  waiting_.erase(0, bytes);
  start_ = PieceStart::kContinued;
  take_(tokens);
}

}  // namespace wring
