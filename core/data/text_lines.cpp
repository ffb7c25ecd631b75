#include "core/data/text_lines.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/base/error.h"
#include "core/base/log.h"

namespace wring {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::string_view line_at(std::string_view text, size_t start) {
  return text.substr(start, text.find_first_of("\r\n", start) - start);
}

int64_t line_number(std::string_view text, size_t offset) {
  int64_t number = 1;
  for (size_t at = 0; at < offset; ++at) {
    if (text[at] == '\n' || (text[at] == '\r' && text[at + 1] != '\n')) ++number;
  }
  return number;
}

// A spreadsheet writes an empty row as separators, and perhaps quotes.
bool has_content(std::string_view line) {
  const size_t first = line.find_first_not_of(" \t,;\"");
  return first != std::string_view::npos && !trim_separators(line).starts_with('#');
}

}  // namespace

std::string_view trim_separators(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSeparators)));
  return text.substr(0, text.find_last_not_of(kSeparators) + 1);
}

std::string unquote(std::string_view field) {
  if (field.size() < 2 || !field.starts_with('"') || !field.ends_with('"')) {
    const size_t comment = std::min(field.find(" #"), field.find("\t#"));
    if (comment != std::string_view::npos)
      return unquote(trim_separators(field.substr(0, comment)));
    return std::string(field);
  }
  std::string text;
  for (size_t at = 1; at + 1 < field.size(); ++at) {
    text += field[at];
    if (field.substr(at, 2) == "\"\"") ++at;
  }
  return text;
}

std::optional<double> parse_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  double value = 0;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool whole_text = failure == std::errc() && end == text.data() + text.size();
  return whole_text && std::isfinite(value) ? std::optional(value) : std::nullopt;
}

TextLines::TextLines(const std::filesystem::path& path, FileBytes bytes)
    : path_(path), bytes_(std::move(bytes)) {
  const std::string_view text = bytes_.view;
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos) {
    throw InputError(
        "{}:{}: this is not UTF-8 text; if it is UTF-16, save it as UTF-8, and if it is binary, "
        "convert it to .npy or .npz",
        path_, line_number(text, zero));
  }
  size_t start = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
  while (start < text.size()) {
    const std::string_view line = line_at(text, start);
    if (has_content(line)) starts_.push_back(start);
    start += line.size() + 1;
  }
}

std::string_view TextLines::operator[](int64_t index) const {
  return trim_separators(line_at(bytes_.view, starts_.at(index)));
}

std::string TextLines::locate(int64_t index) const {
  return fmt::format("{}:{}", path_, line_number(bytes_.view, starts_.at(index)));
}

void TextLines::drop_header() {
  log_info(fmt::format("{}: skipping the header {:?}", locate(0), (*this)[0].substr(0, 80)));
  starts_.erase(starts_.begin());
}

}  // namespace wring
