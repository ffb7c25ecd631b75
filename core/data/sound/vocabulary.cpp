#include "core/data/sound/vocabulary.h"

#include <nlohmann/json.hpp>

#include "core/base/error.h"
#include "core/data/beside_model.h"
#include "core/data/text_lines.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

using TokensByClass = std::map<int64_t, std::string>;

constexpr int64_t kMostCtcClasses = 1 << 20;
constexpr std::string_view kStartOfWord = "\u2581";  // SentencePiece's
constexpr const char* kUnknownLetter = "\uFFFD";

// The tokens with a role, as Wav2Vec2CTCTokenizer names them.
struct TokenRoles {
  std::string blank = "<pad>";
  std::string unknown = "<unk>";
  std::string end_of_word = "|";
  std::string language;  // which of a file's vocabularies, if it has several

  void read(const fs::path& file) {
    const nlohmann::json config = read_json_object(file);
    const auto take = [&](const char* key, std::string& token) {
      nlohmann::json value = config.value(key, nlohmann::json());
      if (value.is_object()) value = value.value("content", nlohmann::json());
      if (value.is_string()) token = value.get<std::string>();
    };
    take("pad_token", blank);
    take("unk_token", unknown);
    take("word_delimiter_token", end_of_word);
    take("target_lang", language);
  }

  std::string spelling_of(std::string token) const {
    if (token == blank || token.find('\0') != std::string::npos) return "";
    if (token == end_of_word || token == "<space>") return " ";
    if (token == unknown || token == "[UNK]" || token == "<UNK>") return kUnknownLetter;
    const bool is_mark = (token.starts_with('<') && token.ends_with('>')) ||
                         (token.starts_with('[') && token.ends_with(']'));
    if (is_mark) return "";
    return token.starts_with(kStartOfWord) ? token.replace(0, kStartOfWord.size(), " ") : token;
  }
};

TokensByClass read_json_tokens(const fs::path& file, const std::string& language) {
  const nlohmann::json whole = read_json_object(file);
  const bool is_nested = whole.contains(language) && whole[language].is_object();
  TokensByClass tokens;
  for (const auto& [token, number] : (is_nested ? whole[language] : whole).items()) {
    if (!number.is_number_unsigned() || number >= kMostCtcClasses) {
      throw InputError(
          "{}: '{}' has no class number; give a file that maps each token to its number",
          file.string(), token);
    }
    tokens[number.get<int64_t>()] = token;
  }
  return tokens;
}

// Lines of `TOKEN NUMBER`, as Kaldi and sherpa-onnx write them. The token may be a space.
TokensByClass read_listed_tokens(const fs::path& file) {
  const TextLines lines(file, load_file(file));
  TokensByClass tokens;
  for (int64_t index = 0; index < lines.count(); ++index) {
    std::string_view line = lines.from(index);
    line = line.substr(0, line.find_first_of("\r\n"));
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    const size_t gap = line.find_last_of(" \t");
    const double number = parse_number(line.substr(gap + 1)).value_or(-1);
    if (gap == std::string_view::npos || number < 0 || number >= kMostCtcClasses) {
      throw InputError("{}: a line of a vocabulary is `TOKEN NUMBER`", lines.locate(index));
    }
    tokens[static_cast<int64_t>(number)] = gap == 0 ? " " : line.substr(0, gap);
  }
  return tokens;
}

}  // namespace

Vocabulary read_vocabulary(const DatasetOptions& options) {
  std::error_code ignored;
  fs::path file = options.preprocess.sound.vocabulary;
  for (const char* name : {"vocab.json", "tokens.txt"}) {
    const fs::path beside = file_beside(options.text.model, name);
    if (file.empty() && fs::exists(beside, ignored)) file = beside;
  }
  if (file.empty()) return {};

  Vocabulary vocabulary{.files = {file}};
  TokenRoles roles;
  if (const fs::path config = file_beside(file, "tokenizer_config.json");
      fs::exists(config, ignored)) {
    roles.read(vocabulary.files.emplace_back(config));
  }
  const TokensByClass tokens = lowercase_extension(file) == ".json"
                                   ? read_json_tokens(file, roles.language)
                                   : read_listed_tokens(file);
  if (tokens.empty()) throw InputError("{}: the vocabulary has no tokens", file.string());
  vocabulary.spellings.resize(tokens.rbegin()->first + 1, kUnknownLetter);
  for (const auto& [number, token] : tokens)
    vocabulary.spellings[number] = roles.spelling_of(token);
  return vocabulary;
}

}  // namespace wring
