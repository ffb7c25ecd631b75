#include "core/text/tokenizer.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "core/base/error.h"
#include "core/base/mapped_file.h"

namespace wring {
namespace {

constexpr size_t kMostTokenizerBytes = size_t{128} << 20U;
constexpr int64_t kMostJsonValues = 5'000'000;
constexpr size_t kMostAddedTokens = 200'000;
constexpr size_t kMostTemplateItems = 16;

// A parsed value takes up to 100 bytes, and follows a comma or an opening bracket.
void require_modest_size(std::string_view json) {
  const auto starts_value = [](char byte) { return byte == ',' || byte == '[' || byte == '{'; };
  if (json.size() <= kMostTokenizerBytes &&
      std::ranges::count_if(json, starts_value) <= kMostJsonValues) {
    return;
  }
  throw InputError(
      "the file has over {} MiB or {} values, which is more than wring reads; check that it is a "
      "tokenizer",
      kMostTokenizerBytes >> 20U, kMostJsonValues);
}

}  // namespace

Tokenizer Tokenizer::load(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  try {
    return parse(mapped.bytes());
  } catch (const InputError& error) {
    throw InputError("{}: {}", file.string(), error.what());
  }
}

Tokenizer Tokenizer::parse(std::string_view json) {
  if (json.starts_with("version https://git-lfs")) {
    throw InputError("this is a Git LFS pointer, not the file; run `git lfs pull` in its folder");
  }
  require_modest_size(json);
  const nlohmann::json document = nlohmann::json::parse(json, nullptr, /*allow_exceptions=*/false);
  if (document.is_discarded()) {
    throw InputError("the file is cut short, or is not JSON; copy or download it again");
  }
  return Tokenizer(JsonPart(document));
}

Tokenizer::Tokenizer(const JsonPart& file)
    : model_(file["model"]),
      normalizer_(file["normalizer"]),
      pre_tokenizer_(file["pre_tokenizer"]) {
  // The last three change no token: they shape batches, and turn tokens back into text.
  file.allow_only({"version", "model", "normalizer", "pre_tokenizer", "added_tokens",
                   "post_processor", "truncation", "padding", "decoder"});
  if (const JsonPart version = file["version"]; version.present() && version.text() != "1.0") {
    version.refuse(fmt::format("version {} of the format", version.text()));
  }
  read_added_tokens(file["added_tokens"]);
  bool has_template = false;
  for (const JsonPart& step : file["post_processor"].steps("processors")) {
    const std::string type = step["type"].text();
    if (type == "ByteLevel") continue;  // it only trims the tokens' offsets
    if (type != "TemplateProcessing") step.refuse(fmt::format("the post-processor '{}'", type));
    if (has_template) step.refuse("a second template");
    has_template = true;
    read_template(step);
  }
}

// `tokenizers` does not go by an entry's `id`: what the vocabulary lacks is numbered on from its
// end.
void Tokenizer::read_added_tokens(const JsonPart& list) {
  std::map<std::string, std::pair<Token, JsonPart>> entries;
  auto unused = static_cast<Token>(model_.vocabulary_size());
  for (const JsonPart& entry : list.items(kMostAddedTokens)) {
    entry.allow_only({"id", "content", "single_word", "lstrip", "rstrip", "normalized", "special"});
    if (entry["single_word"].flag(false)) entry["single_word"].refuse("tokens of whole words only");
    const std::string text = entry["content"].text();
    if (text.size() > kMostAddedTokenBytes) {
      entry.refuse(fmt::format("an added token of over {} bytes", kMostAddedTokenBytes));
    }
    if (text.empty()) continue;
    const auto earlier = entries.find(text);
    const std::optional<Token> known =
        earlier == entries.end() ? model_.find(text) : earlier->second.first;
    entries.insert_or_assign(text, std::pair(known ? *known : unused++, entry));
  }
  std::vector<AddedToken> raw;
  std::vector<AddedToken> normalized;
  for (const auto& [text, numbered] : entries) {
    const auto& [token, entry] = numbered;
    const bool is_normalized = entry["normalized"].flag(!entry["special"].flag(false));
    (is_normalized ? normalized : raw)
        .push_back({is_normalized ? normalizer_.apply({text}) : text, token,
                    entry["lstrip"].flag(false), entry["rstrip"].flag(false)});
  }
  in_raw_text_ = AddedTokens(std::move(raw));
  in_normalized_text_ = AddedTokens(std::move(normalized));
}

void Tokenizer::read_template(const JsonPart& part) {
  part.allow_only({"type", "single", "pair", "special_tokens"});
  int64_t texts = 0;
  for (const JsonPart& item : part["single"].items(kMostTemplateItems)) {
    if (item["Sequence"].present()) {
      ++texts;
      continue;
    }
    const JsonPart special = part["special_tokens"][item["SpecialToken"]["id"].text()];
    for (const JsonPart& number : special["ids"].items(kMostTemplateItems)) {
      (texts == 0 ? opening_ : closing_).push_back(number.token());
    }
  }
  if (texts != 1) part["single"].refuse("a template that does not hold the text just once");
}

void Tokenizer::encode(TextPiece piece, Tokens& tokens) {
  const PieceVisitor encode_word = [&](TextPiece word) { model_.encode(word.text, tokens); };
  in_raw_text_.extract(piece, tokens, [&](TextPiece raw) {
    const std::string text = normalizer_.apply(raw);
    in_normalized_text_.extract({text, raw.start}, tokens,
                                [&](TextPiece plain) { pre_tokenizer_.split(plain, encode_word); });
  });
}

}  // namespace wring
