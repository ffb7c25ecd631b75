#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace wring {

struct SettingsValue;

// One value of a recipe: a mapping, a list, a scalar, or nothing. Copies refer to the same value.
//
// Whoever owns some keys declares them by reading them. Reading records the value, or the default,
// for the filled-in recipe, and a key that nobody read is an error with a suggestion. Every error
// is an InputError that names the file and line, or the --set, that the value came from.
class Settings {
 public:
  // A mapping's value, which is absent if the key is. An absent value reads as an empty mapping.
  Settings operator[](const std::string& key) const;
  bool present() const;  // false for a missing key and for null
  bool is_list() const;
  bool is_mapping() const;
  // For a value that may have several types. Anything in quotes is text.
  bool is_number() const;
  bool is_flag() const;

  // Shorthands, rewritten in place. A scalar `x` becomes {key: x}, or the mapping {x: null}.
  Settings expand_as_value_of(const std::string& key) const;
  Settings expand_as_key() const;

  // A list's items. A single value counts as a list of one, and an absent one as empty.
  std::vector<Settings> items() const;
  // The keys of a mapping whose keys are the user's own names, in the order written.
  std::vector<std::string> keys() const;

  // Without a fallback, the value is required. Bounds are inclusive.
  std::string text(std::optional<std::string> fallback = {}) const;
  std::string choice(const std::vector<std::string>& choices,
                     std::optional<std::string> fallback = {}) const;
  bool flag(std::optional<bool> fallback = {}) const;
  int64_t integer(int64_t lowest, int64_t highest, std::optional<int64_t> fallback = {}) const;
  double real(double lowest, double highest, std::optional<double> fallback = {}) const;
  // Absolute: resolved against the recipe's folder, or the working folder if it came from --set.
  std::filesystem::path path(std::optional<std::string> fallback = {}) const;
  std::filesystem::path folder() const;  // what path() resolves against
  // Every item as text.
  std::vector<std::string> texts(const std::vector<std::string>& fallback = {}) const;
  // Makes the filled-in recipe show this list in place of what was written.
  void fill_in(const std::vector<std::string>& texts) const;

  // "recipe.yaml:12: steps.quantize.exclude", for errors that are found later.
  std::string where() const;
  [[noreturn]] void fail(const std::string& problem) const;

 private:
  friend class SettingsDocument;
  explicit Settings(std::shared_ptr<SettingsValue> value);
  Settings view(SettingsValue& other) const;
  const std::string& scalar(const std::string& expected) const;

  std::shared_ptr<SettingsValue> value_;  // shares ownership of the whole document
};

}  // namespace wring
