#pragma once

#include <filesystem>

#include "core/files/gguf/container.h"

namespace wring::gguf {

enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// The `tokenizer.*` keys for a Hugging Face folder, with a token for each of the table's `rows`.
// Throws InputError if llama.cpp has no tokenizer that splits text as this one does.
Metadata describe_tokenizer(const std::filesystem::path& folder, int64_t rows);

// The text of a tokenizer.json that splits text as those keys say. Throws InputError for a kind
// that wring does not know.
std::string tokenizer_json(const Metadata& metadata);

}  // namespace wring::gguf
