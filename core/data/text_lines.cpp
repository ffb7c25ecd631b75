#include "core/data/text_lines.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/base/error.h"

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
  return line.find_first_not_of(" \t,;\"") != std::string_view::npos ||
         std::ranges::count(line, '"') % 2 == 1;
}

size_t skip_blanks(std::string_view text, size_t at, char separator) {
  return std::min(text.find_first_not_of(separator == '\t' ? " " : " \t", at), text.size());
}

// Where the cell that starts at `start` ends. Quotes count only if they enclose all of it.
size_t end_of_cell(std::string_view text, size_t start, char separator) {
  const std::string enders = separator == ' ' ? " \t\r\n" : std::string{separator, '\r', '\n'};
  const auto next_ender = [&](size_t at) {
    return std::min(text.find_first_of(enders, at), text.size());
  };
  if (text.substr(start).starts_with('"')) {
    const size_t closed = start + end_of_quoted(text.substr(start));
    if (text[closed - 1] == '"' && next_ender(closed) <= skip_blanks(text, closed, separator)) {
      return next_ender(closed);
    }
  }
  return next_ender(start);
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

size_t end_of_quoted(std::string_view text) {
  size_t quote = text.find('"', 1);
  while (quote < text.size() && text.substr(quote, 2) == "\"\"") quote = text.find('"', quote + 2);
  return quote < text.size() ? quote + 1 : text.size();
}

Cells split_cells(std::string_view text, char separator) {
  Cells row;
  for (size_t start = 0;; start = row.length + 1) {
    start = skip_blanks(text, start, separator);
    row.length = end_of_cell(text, start, separator);
    std::string_view cell = text.substr(start, row.length - start);
    cell = cell.substr(0, cell.find_last_not_of(" \t") + 1);
    if (separator == ' ' && cell == "#") break;
    row.values.push_back(cell.starts_with('"') ? unquote(cell) : std::string(cell));
    if (row.length == text.size() || text[row.length] == '\r' || text[row.length] == '\n') break;
  }
  row.count = row.values.size();
  while (!row.values.empty() && row.values.back().empty()) row.values.pop_back();
  return row;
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

void TextLines::keep_if(const std::function<bool(int64_t)>& is_kept) {
  std::vector<size_t> kept;
  for (int64_t index = 0; index < count(); ++index) {
    if (is_kept(index)) kept.push_back(starts_[index]);
  }
  starts_ = std::move(kept);
}

}  // namespace wring
