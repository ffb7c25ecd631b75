#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "core/files/language/architecture.h"

// Language models in llama.cpp's format. Errors are InputErrors.
namespace wring::gguf {

// With Hugging Face's names and layout. Weights are views of `file`, which `owner` keeps valid,
// but for those whose layout differs; they go to the temporary folder.
language::LanguageModel parse_model(std::string_view file,
                                    const std::shared_ptr<const void>& owner);

// Writes a Hugging Face folder's weights unrounded, with its tokenizer and chat template. It
// refuses a model that llama.cpp would compute differently. Equal folders of equal names give
// equal bytes.
void convert_folder(const std::filesystem::path& folder, const std::filesystem::path& output);

}  // namespace wring::gguf
