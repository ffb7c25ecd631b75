#pragma once

#include <filesystem>

#include "core/files/gguf/container.h"

namespace wring::gguf {

// The `tokenizer.*` keys for a Hugging Face folder, with a token for each of the table's `rows`.
// Throws InputError if llama.cpp has no tokenizer that splits text as this one does.
Metadata describe_tokenizer(const std::filesystem::path& folder, int64_t rows);

}  // namespace wring::gguf
