#pragma once

#include <filesystem>

namespace wring {

// Whether two tokenizer.json files give the same tokens for a sample of prose, digits, code and
// other scripts. Throws InputError as Tokenizer::load() does.
bool tokenize_alike(const std::filesystem::path& first, const std::filesystem::path& second);

}  // namespace wring
