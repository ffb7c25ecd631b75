#pragma once

#include <string>
#include <string_view>

namespace wring {

// `text` with an escape, such as \x1b, for each character that a terminal might obey instead of
// showing, and for each byte that is not UTF-8. Those in `kept` stay, as do quotes and backslashes.
// Everything that wring prints or logs goes through it, since names come from other people's files.
std::string printable(std::string_view text, std::string_view kept = "\n\t");

// Writes printable(text) to standard output.
void print_output(std::string_view text);

}  // namespace wring
