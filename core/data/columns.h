#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace wring {

enum class TableUse : uint8_t {
  kImages,            // a list of images, perhaps with labels or masks
  kUnlabelledImages,  // the same, where nothing will read the labels
  kLabels,            // labels, perhaps with the names of their samples
};

// A header row, and the columns that matter in it.
struct Columns {
  char separator = ',';  // as split_cells takes it
  std::vector<std::string> headings;
  std::optional<size_t> name;
  std::optional<size_t> label;
  bool label_is_unclear = false;  // there is none, though several columns could be it
};

// A number, or the true or false of pandas, R and spreadsheets.
std::optional<double> parse_label(std::string_view text);

// Whether a heading is one of the usual words for a label, such as `label`, `Class` or `target`.
bool is_label_heading(std::string_view heading);

// Both texts run from the start of their row. Absent unless they divide into the same two or more
// columns. `prefers_names` says that classes' names can be turned into numbers.
std::optional<Columns> find_columns(std::string_view header, std::string_view first_row,
                                    TableUse use, bool prefers_names,
                                    const std::function<bool(const std::string&)>& is_sample);

}  // namespace wring
