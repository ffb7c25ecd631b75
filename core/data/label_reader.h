#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/data/class_numbers.h"
#include "core/data/table.h"

namespace wring {

// Turns the labels of one table into numbers. If every one is a number they are taken as they are,
// and otherwise they are all names of classes. Threads may share it after survey().
class LabelReader {
 public:
  explicit LabelReader(const ClassOptions& options) : classes_(options) {}

  bool accepts(const std::string& label) const {
    return parse_label(label) || classes_.lists(label);
  }

  // Throws InputError for a row whose label is neither, with `remedy` for one that is no number.
  void survey(const Table& table, std::string_view remedy);

  bool are_all_whole() const { return are_all_whole_; }
  double value(const std::string& label) const;

 private:
  ClassNumbers classes_;
  bool are_names_ = false;
  bool are_all_whole_ = true;
};

}  // namespace wring
