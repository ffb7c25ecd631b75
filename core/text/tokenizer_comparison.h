#pragma once

#include <string_view>

namespace wring {

// Whether the texts of two tokenizer.json files give the same tokens for a sample of prose, digits,
// code and other scripts. Throws InputError as Tokenizer::parse() does.
bool tokenize_alike(std::string_view first, std::string_view second);

}  // namespace wring
