#include "core/data/class_numbers.h"

#include <algorithm>
#include <charconv>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/data/text_lines.h"

namespace wring {
namespace {

std::string first_word(std::string_view line) {
  return std::string(line.substr(0, line.find_first_of(" \t,;:")));
}

std::string after_first_word(std::string_view line) {
  line.remove_prefix(std::min(line.size(), first_word(line).size() + 1));
  return unquote(trim_separators(line));
}

// One name a line. If every line starts with its index, as in "0 tench", that is no part of it.
std::vector<std::string> read_class_file(const std::filesystem::path& path) {
  TextLines lines(path, load_file(path));
  lines.keep_if([&](int64_t line) { return !lines[line].starts_with("# "); });
  bool are_indexed = true;
  for (int64_t line = 0; line < lines.count(); ++line) {
    are_indexed = are_indexed && first_word(lines[line]) == std::to_string(line) &&
                  !after_first_word(lines[line]).empty();
  }
  std::vector<std::string> names(lines.count());
  for (int64_t line = 0; line < lines.count(); ++line) {
    names[line] = are_indexed ? after_first_word(lines[line]) : unquote(lines[line]);
  }
  if (names.empty())
    throw InputError("{}: the file names no classes; write one a line", path.string());
  return names;
}

}  // namespace

ClassNumbers::ClassNumbers(const ClassOptions& options)
    : options_(options),
      listed_(options.file.empty() ? options.names : read_class_file(options.file)) {
  const auto number_by = [&](const auto& key_of) {
    decltype(numbers_) numbers;
    for (int64_t number = 0; number < listed_count(); ++number) {
      const auto [place, is_new] = numbers.emplace(key_of(listed_[number]), number);
      if (!is_new) place->second.reset();
    }
    return numbers;
  };
  numbers_ = number_by(std::identity());
  // A file may describe each class after its name, as in "n01440764 tench, Tinca tinca".
  auto by_first_word = number_by(first_word);
  if (!options.file.empty() && by_first_word.size() == listed_.size())
    numbers_.merge(by_first_word);
}

int64_t ClassNumbers::of_listed(const std::string& name) const {
  const auto found = numbers_.find(name);
  if (found == numbers_.end()) {
    throw InputError("{:?} is not among the `classes`; {}", name.substr(0, 80),
                     suggest(name.substr(0, 80), listed_));
  }
  if (found->second) return *found->second;
  throw InputError("{:?} is among the `classes` twice; give each class a name of its own", name);
}

std::optional<int64_t> ClassNumbers::of_folder(const std::string& name) const {
  if (are_listed()) return of_listed(name);
  if (options_.order == NameOrder::kNumeric) {
    if (const std::optional<NumberedName> parts = split_numbered_name(name)) return parts->number;
    throw InputError(
        "`classes` is numeric, but the folder '{}' has no number in its name; rename it, or list "
        "the classes by name",
        name);
  }
  const auto found = std::ranges::lower_bound(options_.folders, name);
  if (found == options_.folders.end() || *found != name) return std::nullopt;
  return found - options_.folders.begin();
}

std::optional<NumberedName> split_numbered_name(std::string_view name) {
  NumberedName parts{name.substr(0, name.find_first_of("0123456789")), 0};
  if (parts.prefix == "-") parts.prefix = {};  // a sign
  name.remove_prefix(parts.prefix.size());
  if (std::from_chars(name.data(), name.data() + name.size(), parts.number).ec != std::errc()) {
    return std::nullopt;
  }
  return parts;
}

}  // namespace wring
