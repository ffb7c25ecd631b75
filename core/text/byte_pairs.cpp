#include "core/text/byte_pairs.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <queue>

#include "core/base/error.h"
#include "core/text/unicode.h"

namespace wring {
namespace {

constexpr size_t kMostRecentWords = size_t{1} << 16U;
constexpr size_t kLongestRecentWord = 32;
constexpr Token kMergedAway = -1;

uint64_t key_of_pair(Token left, Token right) {
  return (uint64_t{static_cast<uint32_t>(left)} << 32U) | static_cast<uint32_t>(right);
}

// ["a", "b"], or in older files "a b".
std::optional<std::array<std::string_view, 2>> halves_of_merge(const nlohmann::json& merge) {
  const auto view = [](const nlohmann::json& text) -> std::string_view {
    return text.get_ref<const std::string&>();
  };
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return std::array{view(merge[0]), view(merge[1])};
  }
  if (!merge.is_string() || std::ranges::count(view(merge), ' ') != 1) return std::nullopt;
  const size_t space = view(merge).find(' ');
  return std::array{view(merge).substr(0, space), view(merge).substr(space + 1)};
}

void require_plain_byte_pairs(const JsonPart& part) {
  const JsonPart type = part["type"];
  if (type.present() && type.text() != "BPE") {
    type.refuse(fmt::format("tokenizers of type '{}'", type.text()));
  }
  // Old files give no type.
  if (!type.present() && !part["merges"].present()) part.refuse("tokenizers other than BPE");
  part.allow_only({"type", "vocab", "merges", "unk_token", "fuse_unk", "byte_fallback",
                   "ignore_merges", "dropout", "continuing_subword_prefix", "end_of_word_suffix"});
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (part[key].present() && !part[key].text().empty())
      part[key].refuse("marks on parts of words");
  }
  const JsonPart dropout = part["dropout"];
  if (dropout.present() && dropout.raw() != 0) dropout.refuse("merges that are skipped at random");
}

}  // namespace

BytePairModel::BytePairModel(const JsonPart& part) {
  require_plain_byte_pairs(part);
  read_vocabulary(part["vocab"]);
  read_merges(part["merges"]);
  if (part["unk_token"].present()) unknown_ = part["unk_token"].text();
  if (part["byte_fallback"].flag(false)) {
    for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
      byte_tokens_[byte] = find(fmt::format("<0x{:02X}>", byte));
    }
  }
  fuses_unknown_ = part["fuse_unk"].flag(false);
  prefers_whole_words_ = part["ignore_merges"].flag(false);
}

void BytePairModel::read_vocabulary(const JsonPart& part) {
  const nlohmann::json& entries = part.raw();
  if (!entries.is_object()) part.fail("expected a mapping");
  vocabulary_.reserve(entries.size());
  for (auto entry = entries.begin(); entry != entries.end(); ++entry) {
    vocabulary_[entry.key()] =
        is_token_number(*entry) ? entry->get<Token>() : part[entry.key()].token();
  }
}

void BytePairModel::read_merges(const JsonPart& part) {
  if (!part.raw().is_array()) part.fail("expected a list");
  merges_.reserve(part.raw().size());
  uint32_t rank = 0;
  const auto token_of = [&](std::string_view text) {
    const std::optional<Token> token = find(text);
    if (!token)
      part.fail(fmt::format("item {} needs '{}', which the vocabulary lacks", rank, text));
    return *token;
  };
  for (const nlohmann::json& merge : part.raw()) {
    const auto halves = halves_of_merge(merge);
    if (!halves) part.fail(fmt::format("item {} is not two tokens", rank));
    const auto [left, right] = *halves;
    const Token result = token_of(std::string(left).append(right));
    merges_[key_of_pair(token_of(left), token_of(right))] = {rank, result};
    ++rank;
  }
}

std::optional<Token> BytePairModel::find(std::string_view text) const {
  const auto found = vocabulary_.find(text);
  return found == vocabulary_.end() ? std::nullopt : std::optional(found->second);
}

// A byte-level vocabulary may name one that it neither has nor needs.
Token BytePairModel::unknown_token() const {
  if (const std::optional<Token> token = find(*unknown_)) return *token;
  throw InputError(
      "the text needs the tokenizer's `unk_token`, '{}', which its vocabulary lacks; check that "
      "tokenizer.json is the model's own",
      *unknown_);
}

Tokens BytePairModel::spell(std::string_view word) const {
  Tokens symbols;
  bool owes_unknown = false;  // as in `tokenizers`, it waits for the next known character
  const auto has_token = [&](unsigned char byte) { return byte_tokens_[byte].has_value(); };
  while (!word.empty()) {
    const std::string_view character = first_character(word);
    word.remove_prefix(character.size());
    if (const std::optional<Token> token = find(character)) {
      if (owes_unknown) symbols.push_back(unknown_token());
      owes_unknown = false;
      symbols.push_back(*token);
    } else if (std::ranges::all_of(character, has_token)) {
      for (const unsigned char byte : character) symbols.push_back(*byte_tokens_[byte]);
    } else if (unknown_) {
      if (owes_unknown && !fuses_unknown_) symbols.push_back(unknown_token());
      owes_unknown = true;
    }
  }
  if (owes_unknown) symbols.push_back(unknown_token());
  return symbols;
}

// A SentencePiece word is a whole passage, so the symbols are linked, and their pairs queued.
void BytePairModel::merge(Tokens symbols, Tokens& tokens) const {
  const auto count = static_cast<int32_t>(symbols.size());
  std::vector<int32_t> next(count);
  std::vector<int32_t> previous(count);
  std::iota(next.begin(), next.end(), 1);
  std::iota(previous.begin(), previous.end(), -1);
  const auto merge_at = [&](int32_t left) -> const Merge* {
    if (left < 0 || symbols[left] == kMergedAway || next[left] == count) return nullptr;
    const auto found = merges_.find(key_of_pair(symbols[left], symbols[next[left]]));
    return found == merges_.end() ? nullptr : &found->second;
  };

  struct Candidate {
    uint64_t order;  // the rank, and then the place
    Token result;
    bool operator<(const Candidate& other) const { return order > other.order; }
  };
  std::priority_queue<Candidate> queue;
  const auto offer = [&](int32_t left) {
    if (const Merge* found = merge_at(left)) {
      queue.push({(uint64_t{found->rank} << 32U) | static_cast<uint32_t>(left), found->result});
    }
  };
  for (int32_t left = 0; left < count; ++left) offer(left);
  while (!queue.empty()) {
    const Candidate best = queue.top();
    queue.pop();
    const auto left = static_cast<int32_t>(best.order);
    const Merge* still = merge_at(left);
    if (still == nullptr || still->result != best.result) continue;
    symbols[left] = best.result;
    symbols[next[left]] = kMergedAway;
    next[left] = next[next[left]];
    if (next[left] < count) previous[next[left]] = left;
    offer(previous[left]);
    offer(left);
  }
  for (int32_t at = 0; at < count; at = next[at]) tokens.push_back(symbols[at]);
}

void BytePairModel::encode(std::string_view word, Tokens& tokens) {
  if (const std::optional<Token> whole = prefers_whole_words_ ? find(word) : std::nullopt) {
    return tokens.push_back(*whole);
  }
  if (word.size() > kLongestRecentWord) return merge(spell(word), tokens);
  auto known = recent_words_.find(word);
  if (known == recent_words_.end()) {
    if (recent_words_.size() == kMostRecentWords) recent_words_.clear();
    known = recent_words_.emplace(word, Tokens()).first;
    merge(spell(word), known->second);
  }
  tokens.insert(tokens.end(), known->second.begin(), known->second.end());
}

}  // namespace wring
