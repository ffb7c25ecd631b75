#include "core/files/gguf/vocabulary.h"

#include <algorithm>
#include <unordered_map>

#include "core/base/context.h"
#include "core/base/mapped_file.h"
#include "core/base/text.h"
#include "core/files/gguf/splitting.h"
#include "core/files/huggingface/folder.h"

namespace wring::gguf {
namespace {

namespace fs = std::filesystem;
using huggingface::has_file;
using huggingface::Json;
using huggingface::member;

std::string text_in(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

Json read_if_there(const fs::path& folder, const std::string& name) {
  return has_file(folder, name) ? huggingface::read_json(folder / name) : Json();
}

std::pair<std::string, std::string> read_merge(const Json& merge) {
  if (merge.is_array() && merge.size() == 2) return {text_in(merge[0]), text_in(merge[1])};
  const std::string both = text_in(merge);
  const size_t space = both.find(' ');
  if (space == std::string::npos) throw InputError("a merge is no pair; download the file again");
  return {both.substr(0, space), both.substr(space + 1)};
}

class Vocabulary {
 public:
  Vocabulary(const Json& tokenizer, int64_t rows)
      : model_(member(tokenizer, "model")),
        splitting_(find_splitting(tokenizer)),
        tokens_(rows),
        types_(rows, kUnused) {
    for (const auto& entry : member(model_, "vocab").items()) {
      const std::optional<size_t> id = id_in(entry.value());
      if (!id) {
        throw InputError(
            "token '{}' has no row among the model's {}; check that the tokenizer is the model's "
            "own",
            entry.key(), rows);
      }
      tokens_[*id] = entry.key();
      const bool is_byte = !splitting_.is_byte_level && matches_glob("<0x?\?>", entry.key());
      types_[*id] = is_byte ? kByte : kNormal;
    }
    for (const Json& added : member(tokenizer, "added_tokens")) add(added);
    for (size_t id = 0; id < tokens_.size(); ++id) {
      if (types_[id] == kUnused) tokens_[id] = fmt::format("[PAD{}]", id);
      if (ids_.emplace(tokens_[id], id).second) continue;
      throw InputError("token '{}' has two ids, which llama.cpp refuses; rename one", tokens_[id]);
    }
    if (const auto unknown = id_of(member(model_, "unk_token"))) types_[*unknown] = kUnknown;
  }

  // Absent unless it is the number of a row.
  std::optional<size_t> id_in(const Json& number) const {
    if (!number.is_number_unsigned() || number.get<size_t>() >= tokens_.size()) return std::nullopt;
    return number.get<size_t>();
  }

  // `token` is its text, or an object with that as its `content`.
  std::optional<size_t> id_of(const Json& token) const {
    const auto found = ids_.find(text_in(token.is_object() ? member(token, "content") : token));
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  Metadata keys() const {
    const bool is_byte_level = splitting_.is_byte_level;
    return {{"model", Value::text(is_byte_level ? "gpt2" : "llama")},
            {"pre", Value::text(splitting_.rules)},
            {"add_space_prefix", Value::flag(splitting_.adds_space)},
            {"tokens", Value::list(tokens_)},
            {"token_type", Value::list(types_)},
            {is_byte_level ? "merges" : "scores", is_byte_level ? merges() : scores()}};
  }

 private:
  // One with no row, such as Gemma 3's for images, is never an input. One that spells spaces with
  // marks is never in the text, so only merging makes it.
  void add(const Json& added) {
    const std::optional<size_t> id = id_in(member(added, "id"));
    if (!id) return;
    tokens_[*id] = text_in(member(added, "content"));
    const bool is_merged = types_[*id] == kNormal && tokens_[*id].find("▁") != std::string::npos;
    if (!is_merged) types_[*id] = kUserDefined;
    if (member(added, "special") == true) types_[*id] = kControl;
  }

  Value merges() const {
    std::vector<std::string> all;
    for (const Json& merge : member(model_, "merges")) {
      const auto [left, right] = read_merge(merge);
      all.push_back(left + " " + right);
    }
    return Value::list(all);
  }

  // llama.cpp makes the token with the highest score first, so a score is minus its first merge's
  // place.
  Value scores() const {
    const Json& merges = member(model_, "merges");
    std::vector<float> all(tokens_.size(), -static_cast<float>(merges.size()));
    for (size_t place = merges.size(); place-- > 0;) {
      const auto [left, right] = read_merge(merges[place]);
      if (const auto id = id_of(left + right)) all[*id] = -static_cast<float>(place);
    }
    return Value::list(all);
  }

  const Json& model_;
  Splitting splitting_;
  std::vector<std::string> tokens_;
  std::vector<int32_t> types_;
  std::unordered_map<std::string, size_t> ids_;
};

using SpecialIds = std::map<std::string, size_t>;  // by role, in GGUF's words

// The tokens that the tokenizer puts around every text.
SpecialIds find_framing(const Json& tokenizer, const Vocabulary& vocabulary) {
  SpecialIds framing;
  for (const Json& part : parts_of_stage(member(tokenizer, "post_processor"))) {
    if (member(part, "type") == "ByteLevel") continue;
    bool fits = member(part, "type") == "TemplateProcessing";
    std::string role = "bos";
    for (const Json& piece : member(part, "single")) {
      if (piece.contains("Sequence")) {
        role = "eos";
        continue;
      }
      const auto id = vocabulary.id_of(member(member(piece, "SpecialToken"), "id"));
      fits = fits && id && framing.emplace(role, *id).second;
    }
    if (fits) continue;
    throw InputError(
        "llama.cpp adds at most a first and a last token, unlike this `post_processor`; name an "
        ".onnx file");
  }
  return framing;
}

void add_special_ids(const fs::path& folder, const Json& settings, const Vocabulary& vocabulary,
                     SpecialIds& ids) {
  const Json config = read_if_there(folder, huggingface::kConfigFile);
  const Json older = read_if_there(folder, "special_tokens_map.json");
  for (const auto& [role, word] :
       {std::pair("bos", "bos"), {"eos", "eos"}, {"unknown", "unk"}, {"padding", "pad"}}) {
    const std::string key = std::string(word) + "_token";
    for (const auto id :
         {vocabulary.id_of(member(settings, key)), vocabulary.id_of(member(older, key)),
          vocabulary.id_in(member(config, key + "_id"))}) {
      if (id) ids.try_emplace(role, *id);
    }
  }
  // A chat model may stop at several tokens, and GGUF has three roles for those.
  const Json generation = read_if_there(folder, "generation_config.json");
  for (const Json& stop :
       member(generation.contains("eos_token_id") ? generation : config, "eos_token_id")) {
    const std::optional<size_t> id = vocabulary.id_in(stop);
    for (const char* role : {"eos", "eot", "eom"}) {
      if (!id || ids.try_emplace(role, *id).first->second == *id) break;
    }
  }
}

void add_chat_templates(const fs::path& folder, const Json& settings, Metadata& keys) {
  const std::string key = "tokenizer.chat_template";
  if (const std::string name = "chat_template.jinja"; has_file(folder, name)) {
    keys[key] =
        Value::text(std::string(MappedFile(huggingface::file_to_copy(folder, name)).bytes()));
    return;
  }
  const Json own = read_if_there(folder, "chat_template.json");
  const Json& given = member(settings.contains("chat_template") ? settings : own, "chat_template");
  if (given.is_string()) keys[key] = Value::text(text_in(given));
  if (!given.is_array()) return;
  std::vector<std::string> names;
  for (const Json& entry : given) {
    const std::string name = text_in(member(entry, "name"));
    if (name != "default") names.push_back(name);
    keys[name == "default" ? key : key + "." + name] =
        Value::text(text_in(member(entry, "template")));
  }
  if (!names.empty()) keys["tokenizer.chat_templates"] = Value::list(names);
}

}  // namespace

Metadata describe_tokenizer(const fs::path& folder, int64_t rows) {
  if (!has_file(folder, "tokenizer.json")) {
    throw InputError(
        "{}: a GGUF file needs the model's tokenizer.json; download it, or write it there with the "
        "save_pretrained of transformers' AutoTokenizer",
        folder.string());
  }
  const fs::path file = folder / "tokenizer.json";
  const Json tokenizer = huggingface::read_json(file);
  std::optional<Vocabulary> vocabulary;
  SpecialIds ids;
  Metadata own;
  in_context(file.string(), [&] {
    own = vocabulary.emplace(tokenizer, rows).keys();
    ids = find_framing(tokenizer, *vocabulary);
  });
  own["add_bos_token"] = Value::flag(ids.contains("bos"));
  own["add_eos_token"] = Value::flag(ids.contains("eos"));
  const Json settings = read_if_there(folder, "tokenizer_config.json");
  add_special_ids(folder, settings, *vocabulary, ids);
  for (const auto& [role, id] : ids)
    own[role + "_token_id"] = Value::count(static_cast<int64_t>(id));

  Metadata keys;
  for (auto& [key, value] : own) keys["tokenizer.ggml." + key] = std::move(value);
  add_chat_templates(folder, settings, keys);
  return keys;
}

}  // namespace wring::gguf
