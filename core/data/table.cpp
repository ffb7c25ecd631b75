#include "core/data/table.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/data/class_numbers.h"
#include "core/data/image_files.h"

namespace wring {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// Where the image's name ends. A name may hold any separator, so its extension is the best guide.
size_t end_of_name(std::string_view line) {
  if (line.starts_with('"')) return end_of_quoted(line);
  const size_t last = line.find_last_of(kSeparators);
  if (last == kNowhere) return line.size();
  const bool ends_in_number = parse_number(unquote(line.substr(last + 1))).has_value();
  if (ends_in_number && has_image_extension(trim_separators(line.substr(0, last)))) return last;
  for (size_t end = line.find_first_of(kSeparators); end != kNowhere;
       end = line.find_first_of(kSeparators, end + 1)) {
    if (has_image_extension(line.substr(0, end))) return end;
  }
  return ends_in_number ? last : std::min(line.find('\t'), line.size());
}

// Whether a `#` is followed by a name, rather than by a space or nothing.
bool has_hash_before_name(std::string_view text) {
  const size_t after = text.find_first_not_of('#');
  return text.starts_with('#') && after != kNowhere && text[after] != ' ' && text[after] != '\t';
}

// A line of `image label`.
Table::Row split_loosely(std::string_view line) {
  const size_t end = end_of_name(line);
  const std::string_view name = trim_separators(line.substr(0, end));
  const std::string_view rest = trim_separators(line.substr(end));
  const bool is_remark =
      rest.starts_with('#') && !(has_hash_before_name(rest) && has_image_extension(rest));
  return {name.starts_with('"') ? unquote(name) : std::string(name),
          is_remark ? "" : unquote(rest)};
}

bool any_word(std::string_view line, const std::function<bool(std::string_view)>& holds) {
  while (!line.empty()) {
    const size_t end = std::min(line.find_first_of(" \t,;|\""), line.size());
    if (end > 0 && holds(line.substr(0, end))) return true;
    line.remove_prefix(std::min(end + 1, line.size()));
  }
  return false;
}

// pandas numbers the columns that have no names: ",0,1".
bool has_numbered_headings(std::string_view text) {
  return std::ranges::any_of(std::string_view(",;\t"), [&](char separator) {
    std::vector<std::string> cells = split_cells(text, separator).values;
    if (cells.size() < 2) return false;
    if (cells[0].empty()) cells.erase(cells.begin());
    return std::ranges::all_of(cells, [&](const std::string& cell) {
      return cell == std::to_string(&cell - cells.data());
    });
  });
}

void log_skipped_header(const TextLines& lines, int64_t line) {
  log_info(
      fmt::format("{}: skipping the header {:?}", lines.locate(line), lines[line].substr(0, 80)));
}

}  // namespace

// Finds a table's form, and which of its lines are rows.
class Table::Reader {
 public:
  Reader(Table& table, Use use, const ClassOptions& classes, const NameTest& is_sample)
      : table_(table), lines_(table.lines_), use_(use), classes_(classes), is_sample_(is_sample) {}

  void read() {
    std::vector<int64_t> opening;
    for (int64_t line = 0; line < lines_.count() && std::ssize(opening) <= kMostHeaderLines;
         ++line) {
      if (!is_comment(line)) opening.push_back(line);
    }
    const int64_t headers = count_headers(opening);
    if (headers > 0) {
      choose_columns(lines_.from(opening[headers - 1]), opening[headers - 1], opening[headers]);
    } else if (!opening.empty() && opening[0] > 0) {
      read_commented_header(opening[0]);
    }
    table_.has_one_column_ =
        !is_list() && !table_.columns_ &&
        (opening.empty() || !has_image_extension(split_loosely(lines_[opening[headers]]).name));
    const bool drops_headers = headers > 0 && !table_.has_one_column_;
    keep_rows(drops_headers ? opening[headers] : 0);
  }

 private:
  bool is_list() const { return use_ != Use::kLabels; }
  bool is_file(const std::string& name) const { return is_list() && is_sample_(name); }

  bool names_image(int64_t line) const {
    if (any_word(lines_[line], has_image_extension) || is_file(split_loosely(lines_[line]).name)) {
      return true;
    }
    return std::ranges::any_of(std::string_view(",;\t"), [&](char separator) {
      return std::ranges::any_of(split_cells(lines_[line], separator).values,
                                 [&](const std::string& cell) { return is_file(cell); });
    });
  }

  bool has_label_heading(int64_t line) const { return any_word(lines_[line], is_label_heading); }

  // "Unnamed: 0" is a heading of pandas'.
  bool holds_label(int64_t line) const {
    if (is_list() || has_label_heading(line) || lines_[line].find("Unnamed: ") != kNowhere) {
      return false;
    }
    return any_word(lines_[line], [&](std::string_view word) {
      return parse_label(word) || classes_.lists(std::string(word));
    });
  }

  // How many of the opening lines are titles and headings. At least one line is left.
  int64_t count_headers(const std::vector<int64_t>& opening) const {
    const int64_t most = std::ssize(opening) - 1;
    const auto is_numbered = [&](int64_t at) {
      // In a label file, "0,1" is more likely a row.
      const std::string_view text = lines_.from(opening[at]);
      return has_numbered_headings(text) && (is_list() || !text.starts_with('0'));
    };
    for (int64_t at = 0; at < most && !names_image(opening[at]); ++at) {
      const bool is_last = names_image(opening[at + 1]) || !has_label_heading(opening[at + 1]);
      if ((is_numbered(at) || (has_label_heading(opening[at]) && is_last)) &&
          columns_of(lines_.from(opening[at]), opening[at + 1])) {
        return at + 1;
      }
    }
    auto first = std::ranges::find_if(opening, [&](int64_t line) { return names_image(line); });
    if (first == opening.end()) {
      first = std::ranges::find_if(opening, [&](int64_t line) { return holds_label(line); });
    }
    int64_t headers = first == opening.end() ? std::min<int64_t>(most, 1) : first - opening.begin();
    // A line that ends in a number is a row whose image is missing.
    while (headers > 0 && parse_number(split_loosely(lines_[opening[headers - 1]]).label))
      --headers;
    return std::max<int64_t>(headers, 0);
  }

  std::optional<Columns> columns_of(std::string_view header, int64_t first_row) const {
    return find_columns(header, lines_.from(first_row), use_, classes_.are_listed(), is_sample_);
  }

  // numpy.savetxt writes its header as a comment.
  void read_commented_header(int64_t first_row) {
    std::string_view header = lines_[first_row - 1];
    if (!header.starts_with("#,")) header.remove_prefix(1);
    if (has_label_heading(first_row - 1) && !is_plain_row(first_row)) {
      choose_columns(header, first_row - 1, first_row);
    }
  }

  // Whether a line is `image label` whatever stands above it.
  bool is_plain_row(int64_t line) const {
    const Row row = split_loosely(lines_[line]);
    if (!is_list()) return parse_label(unquote(lines_[line])).has_value();
    return is_file(row.name) && (row.label.empty() || parse_label(row.label));
  }

  void choose_columns(std::string_view header, int64_t header_line, int64_t first_row) {
    std::optional<Columns> columns = columns_of(header, first_row);
    if (!columns || (is_list() && !columns->name)) return;
    // Read loosely, a name may hold the separator without being in quotes.
    if (columns->separator == ' ' && is_plain_row(first_row)) return;
    const bool is_pair = split_cells(header, columns->separator).values.size() == 2 &&
                         split_cells(lines_.from(first_row), columns->separator).values.size() == 2;
    if (is_pair && columns->name == size_t{0} && columns->separator != '|' &&
        (is_list() || has_image_extension(split_loosely(lines_[first_row]).name))) {
      return;
    }
    if (columns->label_is_unclear && use_ != Use::kUnlabelledImages) {
      throw InputError(
          "{}: it is not clear which of the columns ({}) holds the labels; name just that one "
          "`label`{}",
          lines_.locate(header_line), join(columns->headings, 12),
          is_list() ? ", or if none does, keep only the images" : "");
    }
    table_.columns_ = std::move(columns);
  }

  // A file's name may start with `#`, so such a line is a comment only if it cannot be a row, or is
  // a row that was put out of use.
  bool is_comment(int64_t line) const {
    const std::string_view text = lines_[line];
    if (!text.starts_with('#')) return false;
    const Row row = table_.columns_ ? table_.row(line) : split_loosely(text);
    if (is_file(row.name)) return !row.name.starts_with('#') && is_put_out_of_use(line, row);
    if (!has_hash_before_name(text)) return true;
    if (!is_list() && table_.columns_) {
      return !parse_label(row.label) && !classes_.lists(row.label);
    }
    if (!any_word(text, has_image_extension)) return true;
    return row.name.starts_with('#') ? is_file(row.name.substr(1)) : is_put_out_of_use(line, row);
  }

  // Of a row whose `#` is in a column before the image's.
  bool is_put_out_of_use(int64_t line, const Row& row) const {
    if (!has_row_without_hash_) return false;
    if (row.label.starts_with('#') && classes_.lists(row.label)) return false;
    const std::string_view rest = trim_separators(lines_[line].substr(1));
    if (parse_number(unquote(rest.substr(0, rest.find_first_of(kSeparators))))) return true;
    throw InputError(
        "{}: this could be a comment or a row; delete the line, or put quotes round the cell that "
        "starts with `#`",
        lines_.locate(line));
  }

  void keep_rows(int64_t first_row) {
    for (int64_t line = first_row; line < lines_.count() && !has_row_without_hash_; ++line) {
      has_row_without_hash_ = !lines_[line].starts_with('#');
    }
    std::string_view header;
    const char* end_of_row = nullptr;  // a quoted cell may take several lines
    lines_.keep_if([&](int64_t line) {
      const std::string_view text = lines_.from(line);
      if (line < first_row) {
        if (lines_[line].starts_with('#')) return false;
        header = lines_[line];
        log_skipped_header(lines_, line);
        return false;
      }
      // Files that were joined repeat their header.
      if (std::less()(text.data(), end_of_row) || lines_[line] == header || is_comment(line)) {
        return false;
      }
      if (table_.columns_) end_of_row = text.data() + check_cells(line, *table_.columns_);
      return true;
    });
  }

  // Returns the length of the row's text.
  size_t check_cells(int64_t line, const Columns& columns) const {
    const Cells cells = split_cells(lines_.from(line), columns.separator);
    const size_t wanted = columns.headings.size();
    // Only separators of their own can leave a cell empty.
    if (cells.values.size() > wanted ||
        (columns.separator == ' ' && cells.values.size() < wanted)) {
      throw InputError(
          "{}: the row has {} cells, but the header has {}; put quotes round any that holds the "
          "separator",
          lines_.locate(line), cells.values.size(), wanted);
    }
    return cells.length;
  }

  Table& table_;
  TextLines& lines_;
  Use use_;
  ClassNumbers classes_;
  const NameTest& is_sample_;
  bool has_row_without_hash_ = false;
};

Table::Table(const std::filesystem::path& path, FileBytes bytes, Use use,
             const ClassOptions& classes, const NameTest& is_sample)
    : lines_(path, std::move(bytes)) {
  Reader(*this, use, classes, is_sample).read();
}

Table::Row Table::row(int64_t index) const {
  if (has_one_column_) return {"", unquote(lines_[index])};
  if (!columns_) return split_loosely(lines_[index]);
  const std::vector<std::string> cells =
      split_cells(lines_.from(index), columns_->separator).values;
  const auto cell = [&](std::optional<size_t> column) {
    return column && *column < cells.size() ? cells[*column] : "";
  };
  Row row{cell(columns_->name), cell(columns_->label)};
  // A number may have a remark after it.
  if (std::string bare = unquote(row.label); parse_label(bare)) row.label = std::move(bare);
  return row;
}

void Table::drop_headers(int64_t count) {
  lines_.keep_if([&](int64_t line) {
    if (line < count) log_skipped_header(lines_, line);
    return line >= count;
  });
}

}  // namespace wring
