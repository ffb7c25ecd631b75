#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The tree behind Settings and SettingsDocument. Nothing else includes this.
namespace wring {

struct Key;

// Its items go by their kind or name, in --set and in messages.
inline constexpr std::string_view kStepsKey = "steps";

inline constexpr int kDeepestNesting = 64;

struct SettingsSource {
  std::string name;              // "recipe.yaml" or "--set seed=1"
  std::filesystem::path folder;  // absolute; relative paths start here
  bool has_lines = true;
};

struct SettingsValue {
  enum class Kind : uint8_t { kNull, kScalar, kList, kMapping };

  SettingsValue() = default;
  SettingsValue(const SettingsValue&) = delete;
  SettingsValue& operator=(const SettingsValue&) = delete;

  SettingsValue* find(std::string_view wanted);
  // A null child, which comes from where this value does.
  SettingsValue& add(std::string child_key);
  bool is_step_list() const;
  std::string origin() const;       // "recipe.yaml:12"
  std::string dotted_name() const;  // "steps.quantize.exclude"; empty for the root

  Kind kind = Kind::kNull;
  std::string key;  // in the parent mapping, or the index in the parent list
  std::string scalar;
  bool quoted = false;
  // A null or a scalar may have children too: keys that were asked for, or that --set added to a
  // shorthand which has yet to be expanded.
  std::list<SettingsValue> children;
  SettingsValue* parent = nullptr;
  std::shared_ptr<const SettingsSource> source;
  int line = 0;

  bool written = true;  // false for a key that exists only because a reader asked for it
  bool asked = false;
  const Key* declaration = nullptr;  // a list shares it with its items
  bool is_path = false;              // it was read as one
  bool aliased = false;              // it has an anchor that is used elsewhere
  // What the filled-in recipe shows in its place.
  std::optional<std::string> filled_scalar;
  std::optional<std::vector<std::string>> filled_list;
};

using NamePath = std::function<std::string(const std::filesystem::path&)>;

// Replaces the content of `value`, which must have its source. Throws InputError.
void parse_yaml(const std::string& text, SettingsValue& value);

// What was read, with the defaults that were taken unless `only_written`.
std::string emit_yaml(const SettingsValue& root, const NamePath& name_path, bool only_written);
// The same as lines of `dotted.key: value`.
std::string emit_lines(const SettingsValue& root, const NamePath& name_path, bool only_written);

}  // namespace wring
