#include "compression/language/own_text_opening.h"

#include "core/base/mapped_file.h"
#include "core/files/file_format.h"
#include "core/files/gguf/container.h"
#include "core/files/gguf/vocabulary.h"
#include "core/files/language/architecture.h"
#include "core/text/tokenizer.h"

namespace wring {
namespace {

std::vector<int64_t> opening_in_gguf(const std::filesystem::path& path) {
  const MappedFile file(path);
  const gguf::Metadata keys = gguf::parse_container(file.bytes()).metadata;
  const std::optional<int64_t> token = gguf::opening_token(keys, language::kLargestSize);
  return token ? std::vector{*token} : std::vector<int64_t>();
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
