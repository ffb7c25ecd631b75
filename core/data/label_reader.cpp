#include "core/data/label_reader.h"

#include "core/base/error.h"
#include "core/data/labels.h"

namespace wring {

void LabelReader::survey(const Table& table, std::string_view remedy) {
  const auto require_class = [&](int64_t row) {
    try {
      classes_.of_listed(table.row(row).label);
    } catch (const InputError& error) {
      throw InputError("{}: the label {}", table.locate(row), error.what());
    }
  };
  for (int64_t row = 0; row < table.count() && !are_names_; ++row) {
    const std::string label = table.row(row).label;
    if (const std::optional<double> number = parse_label(label)) {
      are_all_whole_ = are_all_whole_ && is_whole(*number);
    } else if (label.empty()) {
      throw InputError("{}: the row has no label; give it one, or leave its sample out",
                       table.locate(row));
    } else if (classes_.are_listed()) {
      require_class(row);
      are_names_ = are_all_whole_ = true;
    } else {
      throw InputError(
          "{}: the label {:?} is not a number; {}. If it names a class, list the model's classes "
          "in order under `data`, as `classes: [NAME, ...]` or `classes: FILE`",
          table.locate(row), label.substr(0, 80), remedy);
    }
  }
  for (int64_t row = 0; row < table.count() && are_names_; ++row) require_class(row);
}

double LabelReader::value(const std::string& label) const {
  if (const std::optional<double> number = parse_label(label); number && !are_names_)
    return *number;
  return static_cast<double>(classes_.of_listed(label));
}

}  // namespace wring
