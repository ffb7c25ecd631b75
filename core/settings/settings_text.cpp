// What has been read of a document, as text.
#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>

#include "core/settings/settings_value.h"

namespace wring {
namespace {

class Speller {
 public:
  Speller(const NamePath& name_path, bool only_written)
      : name_path_(name_path), only_written_(only_written) {}

  void emit(YAML::Emitter& out, const SettingsValue& value) const {
    if (name_path_ && value.is_path && value.filled_scalar) {
      out << name_path_(*value.filled_scalar);
    } else if (value.filled_list) {
      out << YAML::Flow << *value.filled_list;
    } else if (value.filled_scalar) {
      out << *value.filled_scalar;
    } else if (value.kind == SettingsValue::Kind::kScalar) {
      out << (value.quoted ? YAML::DoubleQuoted : YAML::Auto) << value.scalar;
    } else if (value.kind == SettingsValue::Kind::kList) {
      out << (is_flat(value) ? YAML::Flow : YAML::Block) << YAML::BeginSeq;
      for (const SettingsValue& item : value.children) emit(out, item);
      out << YAML::EndSeq;
    } else if (has_keys(value)) {
      out << YAML::BeginMap;
      for (const SettingsValue& child : value.children) {
        if (is_shown(child)) emit(out << YAML::Key << child.key << YAML::Value, child);
      }
      out << YAML::EndMap;
    } else {
      out << YAML::Null;
    }
  }

  std::string yaml(const SettingsValue& value) const {
    YAML::Emitter out;
    emit(out, value);
    return out.c_str();
  }

  // A list of scalars is one value, and any other list gives its length too.
  void add_lines(const SettingsValue& value, std::string& lines) const {
    if (!is_shown(value)) return;
    const bool is_list = value.kind == SettingsValue::Kind::kList;
    const bool is_whole =
        value.filled_list || value.filled_scalar || (is_list ? is_flat(value) : !has_keys(value));
    if (is_whole || is_list) {
      lines += fmt::format("{:?}: {:?}\n", value.dotted_name(),
                           is_whole ? yaml(value) : std::to_string(value.children.size()));
    }
    if (is_whole) return;
    for (const SettingsValue& child : value.children) add_lines(child, lines);
  }

 private:
  static bool is_flat(const SettingsValue& list) {
    return std::ranges::all_of(list.children,
                               [](const SettingsValue& item) { return item.children.empty(); });
  }

  static bool has_keys(const SettingsValue& value) {
    return value.kind == SettingsValue::Kind::kMapping ||
           (value.kind == SettingsValue::Kind::kNull && has_filled_keys(value));
  }

  static bool has_filled_keys(const SettingsValue& value) {
    return std::ranges::any_of(value.children, is_filled);
  }

  static bool is_filled(const SettingsValue& value) {
    return value.asked &&
           (value.written || value.filled_scalar || value.filled_list || has_filled_keys(value));
  }

  bool is_shown(const SettingsValue& value) const {
    return is_filled(value) && (value.written || !only_written_);
  }

  const NamePath& name_path_;
  bool only_written_;
};

}  // namespace

std::string emit_yaml(const SettingsValue& root, const NamePath& name_path, bool only_written) {
  return Speller(name_path, only_written).yaml(root) + "\n";
}

std::string emit_lines(const SettingsValue& root, const NamePath& name_path, bool only_written) {
  std::string lines;
  Speller(name_path, only_written).add_lines(root, lines);
  return lines;
}

}  // namespace wring
