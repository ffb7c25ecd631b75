#include "compression/language/own_text_opening.h"

#include "core/base/mapped_file.h"
#include "core/files/file_format.h"
#include "core/files/gguf/container.h"
#include "core/files/language/architecture.h"
#include "core/text/tokenizer.h"

namespace wring {
namespace {

std::vector<int64_t> opening_in_gguf(const std::filesystem::path& path) {
  const MappedFile file(path);
  const gguf::Metadata keys = gguf::parse_container(file.bytes()).metadata;
  const auto value_of = [&](const std::string& key, const gguf::Value& fallback) {
    const auto found = keys.find("tokenizer.ggml." + key);
    return found == keys.end() ? fallback : found->second;
  };
  const gguf::Value no = gguf::Value::flag(false);
  // Where a file does not say, llama.cpp adds the token for these tokenizers.
  const bool is_usual =
      value_of("model", no).as_text() == "llama" || value_of("pre", no).as_text() == "llama-bpe";
  if (value_of("add_bos_token", gguf::Value::flag(is_usual)) == no) return {};
  const double token = value_of("bos_token_id", gguf::Value::text("")).as_number().value_or(-1);
  if (token >= 0 && token < language::kLargestSize) return {static_cast<int64_t>(token)};
  return {};
}

}  // namespace

std::vector<int64_t> opening_tokens(const ModelFile& model) {
  if (model.format == &gguf_format()) return opening_in_gguf(model.path);
  const std::filesystem::path file = model.path / "tokenizer.json";
  if (std::error_code ignored; !std::filesystem::exists(file, ignored)) return {};
  const Tokens opening = Tokenizer::load(file).opening();
  return {opening.begin(), opening.end()};
}

}  // namespace wring
