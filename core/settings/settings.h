#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace wring {

struct Key;
struct SettingsValue;

// One value of a recipe: a mapping, a list, a scalar, or nothing. Copies refer to the same value.
//
// Types, bounds, choices and constant defaults come from the keys' declaration; see key_table.h.
// A key that has none can only be looked for. Reading records the value, or the default, for the
// filled-in recipe, and a key that nobody read is an error with a suggestion. Every error is an
// InputError that names the file and line, or the --set, that the value came from.
class Settings {
 public:
  // Of a document's top level, and so of all below it. `key` must outlive the document.
  void declare(const Key& key) const;

  // A mapping's value, which is absent if the key is. An absent value reads as an empty mapping.
  Settings operator[](const std::string& key) const;
  bool present() const;  // false for a missing key and for null
  bool is_list() const;
  bool is_mapping() const;
  // For a value that may have several types. Anything in quotes is text.
  bool is_number() const;
  bool is_flag() const;

  // Rewrites a scalar in place, as the mapping that it is declared to be short for.
  Settings expanded() const;

  // A list's items. A single value counts as a list of one, and an absent one as empty.
  std::vector<Settings> items() const;
  // The keys of a mapping whose keys are the user's own names, in the order written.
  std::vector<std::string> keys() const;

  // `fallback` is for a default that depends on other things. With none here and none declared,
  // the value is required. Any scalar can be read as text.
  std::string text(std::optional<std::string> fallback = {}) const;
  std::string choice(std::optional<std::string> fallback = {}) const;
  bool flag(std::optional<bool> fallback = {}) const;
  int64_t integer(std::optional<int64_t> fallback = {}) const;
  double real(std::optional<double> fallback = {}) const;
  const std::vector<std::string>& choices() const;
  // A required value, whose limits depend on other things. Bounds are inclusive.
  std::string choice_among(const std::vector<std::string>& choices) const;
  int64_t integer_within(int64_t lowest, int64_t highest) const;
  double real_within(double lowest, double highest) const;
  // Absolute: resolved against the recipe's folder, or the working folder if it came from --set.
  std::filesystem::path path(std::optional<std::string> fallback = {}) const;
  std::filesystem::path folder() const;  // what path() resolves against
  // Every item. An absent list is the declared one, or else empty.
  std::vector<std::string> texts() const;
  std::vector<double> reals() const;
  // Makes the filled-in recipe show this list in place of what was written.
  void fill_in(const std::vector<std::string>& texts) const;
  void fill_in_path(const std::filesystem::path& path) const;  // likewise, after path()

  // "recipe.yaml:12: steps.quantize.exclude", for errors that are found later.
  std::string where() const;
  [[noreturn]] void fail(const std::string& problem) const;

 private:
  friend class SettingsDocument;
  explicit Settings(std::shared_ptr<SettingsValue> value);
  Settings view(SettingsValue& other, const Key* key) const;
  const Key& declaration() const;
  const std::string& scalar(const std::string& expected) const;

  std::shared_ptr<SettingsValue> value_;  // shares ownership of the whole document
};

}  // namespace wring
