#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "core/settings/settings.h"

namespace wring {

// Of a recipe's file, and of all its text once every alias is written out.
inline constexpr size_t kMostRecipeBytes = size_t{16} << 20U;

// A YAML recipe with its overrides. Every error is an InputError that says where the cause is.
class SettingsDocument {
 public:
  // `name` is the file's name in messages; relative paths start from `folder`, which is absolute.
  SettingsDocument(const std::string& text, const std::string& name,
                   const std::filesystem::path& folder);

  // Applies "KEY=VALUE", where the key is dotted and the value is YAML whose relative paths start
  // from `folder`. A list's items go by index, and steps also by kind or name.
  void set(const std::string& assignment, const std::filesystem::path& folder);
  // The same with a value of another document, which keeps its place in messages.
  void set(const std::string& key, const Settings& value);
  // Lays another document's mapping over this one, but for its keys `left_out`. Mappings are merged
  // key by key; lists, scalars and the steps are replaced.
  void merge(const Settings& mapping, const std::vector<std::string>& left_out);
  // Keeps read() from rejecting what is under `part`, since it is meant for another document.
  static void pass_on(const Settings& part);
  // Sets a top-level key to exactly `text`, on behalf of the option `--key`.
  void set_text(const std::string& key, const std::string& text,
                const std::filesystem::path& folder);

  // Removes a mapping's key, addressed as in set(), if it is there.
  void erase(const std::string& key);
  // Puts a YAML list of steps, which may be empty, in the place of the recipe's step `index`.
  void replace_step(size_t index, const std::string& steps);

  // Gives `reader` the top level, then rejects any key that it did not ask for. If it throws, a key
  // that is plainly misspelt is reported instead, as the likely cause.
  void read(const std::function<void(const Settings&)>& reader);

  // After read(): YAML that reads the same from any folder, whatever the defaults become.
  std::string filled_in() const;
  // The same of one value, as far as it has been read. `name_path` may give the text of paths.
  using NamePath = std::function<std::string(const std::filesystem::path&)>;
  static std::string filled_in(const Settings& part, const NamePath& name_path = {});
  // The same, or as lines of `dotted.key: value`, and if `only_written` without the defaults.
  static std::string as_yaml(const Settings& part, const NamePath& name_path, bool only_written);
  static std::string as_lines(const Settings& part, const NamePath& name_path, bool only_written);

 private:
  std::shared_ptr<SettingsValue> root_;
};

}  // namespace wring
