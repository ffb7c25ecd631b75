#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "core/files/file_piece.h"
#include "core/files/language/architecture.h"
#include "core/files/model_file.h"

// Language models in llama.cpp's format. Errors are InputErrors.
namespace wring::gguf {

// With Hugging Face's names and layout. Weights are views of `file`, which `owner` keeps valid,
// but for those whose layout differs; they go to the temporary folder.
language::LanguageModel parse_model(std::string_view file,
                                    const std::shared_ptr<const void>& owner);

// Writes the weights as they are, with the tokenizer and chat template of `source`. It refuses a
// model that llama.cpp would compute differently. Equal models from sources of equal names give
// equal bytes.
void write_model(const language::LanguageModel& model, const ModelFile& source,
                 const std::filesystem::path& output, TensorBytes content = TensorBytes::kWritten);
std::vector<FilePiece> model_pieces(language::LanguageModel model, const ModelFile& source,
                                    const std::filesystem::path& output);
// The size of that file. Throws if that would.
int64_t count_bytes(const language::LanguageModel& model, const ModelFile& source);

}  // namespace wring::gguf
