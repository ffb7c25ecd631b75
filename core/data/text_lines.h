#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/data/file_bytes.h"

namespace wring {

// What may stand between the fields of a line.
inline constexpr std::string_view kSeparators = " \t,;";

// `text` without separators at either end.
std::string_view trim_separators(std::string_view text);

// One field: without its quotes, if it has them, and without a `# comment` after it.
std::string unquote(std::string_view field);

// The length of the quoted field that starts `text`; all of it, if the quote is never closed.
size_t end_of_quoted(std::string_view text);

// A row of a table, whose cells may be in quotes, and then hold separators and line breaks.
struct Cells {
  std::vector<std::string> values;  // trimmed, and without the empty ones at the end
  size_t count = 0;                 // with those
  size_t length = 0;                // of the text that they took
};

// The row at the start of `text`. The separator ' ' stands for any run of spaces and tabs, and such
// a row ends at a lone `#`.
Cells split_cells(std::string_view text, char separator);

// The finite number that is all of `text`, if any.
std::optional<double> parse_number(std::string_view text);

// The lines of a UTF-8 file that are not blank. The text stays in the mapped
// file, so a line costs eight bytes of memory. Threads may share it.
class TextLines {
 public:
  // Throws InputError if the file is not such text.
  TextLines(const std::filesystem::path& path, FileBytes bytes);

  int64_t count() const { return std::ssize(starts_); }
  // Without separators at either end.
  std::string_view operator[](int64_t index) const;
  // The rest of the file, from the very start of a line.
  std::string_view from(int64_t index) const { return bytes_.view.substr(starts_.at(index)); }
  // "val.txt:17". Takes time in proportion to the file, so call it only for a message.
  std::string locate(int64_t index) const;

  // Asks about each line in order, by its present index, and then drops those that are not kept.
  void keep_if(const std::function<bool(int64_t index)>& is_kept);

 private:
  std::string path_;
  FileBytes bytes_;
  std::vector<size_t> starts_;
};

}  // namespace wring
