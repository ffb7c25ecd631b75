#pragma once

#include <filesystem>
#include <optional>

#include "core/files/gguf/container.h"

namespace wring::gguf {

enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// The `tokenizer.*` keys for a Hugging Face folder, with a token for each of the table's `rows`.
// Throws InputError if llama.cpp has no tokenizer that splits text as this one does.
Metadata describe_tokenizer(const std::filesystem::path& folder, int64_t rows);

// The text of a tokenizer.json that splits text as those keys say. Throws InputError for a kind
// that wring does not know.
std::string tokenizer_json(const Metadata& metadata);

// The one that llama.cpp puts before a text, if it is among the first `tokens`. It needs only keys
// that every kind of tokenizer has.
std::optional<int64_t> opening_token(const Metadata& metadata, int64_t tokens);

}  // namespace wring::gguf
