#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "core/data/columns.h"
#include "core/data/dataset.h"
#include "core/data/text_lines.h"

namespace wring {

// The rows of a list of images or of a label file, without titles, header and comments. It is read
// by its header's columns if it has one, and otherwise as `image label` lines, or lines of one
// label. Threads may share it. Throws InputError.
class Table {
 public:
  using Use = TableUse;
  using NameTest = std::function<bool(const std::string&)>;

  // Column names, and perhaps titles above them.
  static constexpr int64_t kMostHeaderLines = 8;

  struct Row {
    std::string name;   // of its sample; empty if there is none
    std::string label;  // likewise
  };

  // `is_sample` says whether a name is known to be a sample's. It is not kept.
  Table(const std::filesystem::path& path, FileBytes bytes, Use use, const ClassOptions& classes,
        const NameTest& is_sample);

  int64_t count() const { return lines_.count(); }
  Row row(int64_t index) const;
  std::string locate(int64_t index) const { return lines_.locate(index); }  // slow

  // Such a table keeps its headers, since only the number of samples tells them from bad labels.
  bool has_one_column() const { return has_one_column_; }
  // Drops the first lines, and says so in the log.
  void drop_headers(int64_t count);

 private:
  class Reader;

  TextLines lines_;
  std::optional<Columns> columns_;
  bool has_one_column_ = false;
};

}  // namespace wring
