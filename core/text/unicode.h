#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// What tokenizers need of Unicode. Text is valid UTF-8, unless a function says otherwise.
namespace wring {

// How many of any `bytes`, from the first, are valid UTF-8.
size_t valid_utf8_length(std::string_view bytes);

// The start of the character that holds the byte `at`, which may be the end of `text`.
size_t start_of_character(std::string_view text, size_t at);
// `text` is not empty.
std::string_view first_character(std::string_view text);
std::string utf8_of(int32_t code_point);

// In bytes, of the characters with the property White_Space.
size_t leading_space_length(std::string_view text);
size_t trailing_space_length(std::string_view text);

// NFC, NFD, NFKC or NFKD.
struct NormalForm {
  bool is_composed = false;
  bool is_compatible = false;
};
std::string to_normal_form(std::string_view text, NormalForm form);

}  // namespace wring
