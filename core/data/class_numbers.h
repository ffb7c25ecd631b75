#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/data/dataset.h"

namespace wring {

// The numbers that ClassOptions give to names. Threads may share it. Throws InputError, to which
// the caller adds where the name is written.
class ClassNumbers {
 public:
  // Reads the file of names, if there is one.
  explicit ClassNumbers(const ClassOptions& options);

  // Whether the user named the classes, in a list or a file.
  bool are_listed() const { return !listed_.empty(); }
  int64_t listed_count() const { return std::ssize(listed_); }
  bool lists(const std::string& name) const { return numbers_.contains(name); }
  int64_t of_listed(const std::string& name) const;

  // Absent if the options leave it to the folder's place among its neighbours.
  std::optional<int64_t> of_folder(const std::string& name) const;

 private:
  ClassOptions options_;
  std::vector<std::string> listed_;
  std::map<std::string, std::optional<int64_t>> numbers_;  // absent for a name that repeats
};

// The first number in a name, and what stands before it: "class_" and 7 for "class_07_cat".
struct NumberedName {
  std::string_view prefix;
  int64_t number;
};
std::optional<NumberedName> split_numbered_name(std::string_view name);

}  // namespace wring
