#include "core/text/unicode.h"

#include <utf8proc.h>

#include <array>
#include <cstdlib>
#include <memory>

#include "core/base/error.h"

namespace wring {
namespace {

const uint8_t* unsigned_bytes(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.data());
}

// Negative if `bytes` start with no character.
int64_t decode_character(std::string_view bytes, int32_t& code_point) {
  return utf8proc_iterate(unsigned_bytes(bytes), std::ssize(bytes), &code_point);
}

bool starts_with_space(std::string_view text) {
  constexpr int32_t kNextLine = 0x85;
  int32_t code = 0;
  decode_character(text, code);
  const utf8proc_category_t category = utf8proc_category(code);
  return (code >= '\t' && code <= '\r') || code == kNextLine || category == UTF8PROC_CATEGORY_ZS ||
         category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

bool is_continuation_byte(char byte) { return (static_cast<uint8_t>(byte) & 0xC0U) == 0x80U; }

}  // namespace

size_t valid_utf8_length(std::string_view bytes) {
  size_t at = 0;
  for (int32_t code = 0; at < bytes.size();) {
    const int64_t length = decode_character(bytes.substr(at), code);
    if (length < 0) break;
    at += length;
  }
  return at;
}

size_t start_of_character(std::string_view text, size_t at) {
  while (at > 0 && at < text.size() && is_continuation_byte(text[at])) --at;
  return at;
}

std::string_view first_character(std::string_view text) {
  size_t length = 1;
  while (length < text.size() && is_continuation_byte(text[length])) ++length;
  return text.substr(0, length);
}

std::string utf8_of(int32_t code_point) {
  std::array<uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code_point, bytes.data())};
}

size_t leading_space_length(std::string_view text) {
  size_t end = 0;
  while (end < text.size() && starts_with_space(text.substr(end))) {
    end += first_character(text.substr(end)).size();
  }
  return end;
}

size_t trailing_space_length(std::string_view text) {
  size_t start = text.size();
  while (start > 0 && starts_with_space(text.substr(start_of_character(text, start - 1)))) {
    start = start_of_character(text, start - 1);
  }
  return text.size() - start;
}

std::string to_normal_form(std::string_view text, NormalForm form) {
  const int options = UTF8PROC_STABLE | (form.is_composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (form.is_compatible ? UTF8PROC_COMPAT : 0);
  uint8_t* result = nullptr;
  const int64_t length = utf8proc_map(unsigned_bytes(text), std::ssize(text), &result,
                                      static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(result, std::free);
  if (length < 0) throw Error("cannot normalize text: {}", utf8proc_errmsg(length));
  return {result, result + length};
}

}  // namespace wring
