#include "core/base/printable.h"

#include <fmt/format.h>

#include <algorithm>

namespace wring {

std::string printable(std::string_view text, std::string_view kept) {
  const std::string literal = std::string(kept) + "\"\\";
  std::string result;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find_first_of(literal, start), text.size());
    const std::string quoted = fmt::format("{:?}", text.substr(start, end - start));
    result.append(quoted, 1, quoted.size() - 2).append(text.substr(end, 1));
    start = end + 1;
  }
  return result;
}

void print_output(std::string_view text) { fmt::print("{}", printable(text)); }

}  // namespace wring
