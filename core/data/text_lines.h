#pragma once

#include <cstdint>
#include <filesystem>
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

// The finite number that is all of `text`, if any.
std::optional<double> parse_number(std::string_view text);

// The lines of a UTF-8 file that are neither blank nor `#` comments. The text stays in the mapped
// file, so a line costs eight bytes of memory. Threads may share it.
class TextLines {
 public:
  // Throws InputError if the file is not such text.
  TextLines(const std::filesystem::path& path, FileBytes bytes);

  int64_t count() const { return std::ssize(starts_); }
  // Without separators at either end.
  std::string_view operator[](int64_t index) const;
  // "val.txt:17". Takes time in proportion to the file, so call it only for a message.
  std::string locate(int64_t index) const;

  // Drops the first line as a header row, and says so in the log.
  void drop_header();

 private:
  std::string path_;
  FileBytes bytes_;
  std::vector<size_t> starts_;
};

}  // namespace wring
