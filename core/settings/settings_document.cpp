#include "core/settings/settings_document.h"

#include <algorithm>
#include <cstdlib>
#include <span>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/settings/settings_value.h"

namespace wring {
namespace {

using Kind = SettingsValue::Kind;
using Source = std::shared_ptr<const SettingsSource>;

Source option_source(std::string name, const std::filesystem::path& folder) {
  return std::make_shared<SettingsSource>(std::move(name), folder, false);
}

// "a.b[0].c" and "a.b.0.c" both give {a, b, 0, c}.
std::vector<std::string> split_key(std::string_view key) {
  std::vector<std::string> parts(1);
  for (const char c : key) {
    if (c == '.' || c == '[') {
      parts.emplace_back();
    } else if (c != ']' && c != ' ') {
      parts.back() += c;
    }
  }
  return parts;
}

// The value under a step's kind, or null if the item is no step.
SettingsValue* step_options(SettingsValue& item) {
  if (item.kind == Kind::kScalar) {
    item.kind = Kind::kMapping;
    item.add(item.scalar);
  }
  return item.kind == Kind::kMapping && !item.children.empty() ? &item.children.front() : nullptr;
}

SettingsValue& find_step(SettingsValue& steps, const std::string& wanted, const Source& source) {
  std::vector<SettingsValue*> of_kind;
  std::vector<std::string> known;
  for (SettingsValue& item : steps.children) {
    SettingsValue* options = step_options(item);
    if (options == nullptr) continue;
    if (const SettingsValue* name = options->find("name")) {
      if (name->scalar == wanted) return *options;
      known.push_back(name->scalar);
    }
    if (options->key == wanted) of_kind.push_back(options);
    known.push_back(options->key);
  }
  if (of_kind.size() > 1) {
    throw InputError("{}: the recipe has {} {} steps; address one by its `name`, or as steps.0",
                     source->name, of_kind.size(), wanted);
  }
  if (of_kind.empty()) {
    throw InputError("{}: the recipe has no step '{}'; {}", source->name, wanted,
                     known.empty() ? "add it there" : suggest(wanted, known));
  }
  return *of_kind.front();
}

// The value that `parts` address, made if it is missing.
SettingsValue& locate(SettingsValue& value, std::span<const std::string> parts,
                      const Source& source) {
  if (parts.empty()) return value;
  const std::string& part = parts.front();
  const std::span<const std::string> rest = parts.subspan(1);
  if (value.key == kStepsKey && value.kind == Kind::kScalar) step_options(value);
  SettingsValue* child = value.find(part);

  if (value.is_step_list()) {
    if (child == nullptr) return locate(find_step(value, part, source), rest, source);
    // After an index, the kind may be left out.
    SettingsValue* options = step_options(*child);
    if (options != nullptr && !rest.empty() && rest.front() != options->key) child = options;
  } else if (child == nullptr && value.kind == Kind::kList) {
    throw InputError("{}: {} is a list of {}; address an item by its index, counting from 0",
                     source->name, value.dotted_name(), value.children.size());
  } else if (child == nullptr) {
    if (value.kind == Kind::kNull) value.kind = Kind::kMapping;
    child = &value.add(part);
    child->source = source;
  }
  return locate(*child, rest, source);
}

SettingsValue& locate_dotted(SettingsValue& root, std::string_view key, const Source& source) {
  const std::vector<std::string> parts = split_key(key);
  if (std::ranges::any_of(parts, &std::string::empty)) {
    throw InputError("{}: expected KEY=VALUE, as in --set steps.quantize.calibrator=mse",
                     source->name);
  }
  if (std::ssize(parts) > kDeepestNesting) {
    throw InputError("{:.60}...: the key nests deeper than the limit of {} levels; shorten it",
                     source->name, kDeepestNesting);
  }
  return locate(root, parts, source);
}

void overwrite(SettingsValue& target, const SettingsValue& value) {
  target.kind = value.kind;
  target.scalar = value.scalar;
  target.quoted = value.quoted;
  target.source = value.source;
  target.line = value.line;
  target.children.clear();
  for (const SettingsValue& child : value.children) {
    if (child.written) overwrite(target.add(child.key), child);
  }
}

// A scalar may be a shorthand for a mapping, so it takes keys as it does from --set.
void merge_key(SettingsValue& mapping, const SettingsValue& value) {
  SettingsValue* target = mapping.find(value.key);
  if (target == nullptr) target = &mapping.add(value.key);
  const bool takes_keys = target->kind == Kind::kMapping || target->kind == Kind::kScalar;
  if (value.kind != Kind::kMapping || !takes_keys || value.key == kStepsKey) {
    overwrite(*target, value);
    return;
  }
  for (const SettingsValue& child : value.children) merge_key(*target, child);
}

void mark_asked(SettingsValue& value) {
  value.asked = true;
  for (SettingsValue& child : value.children) mark_asked(child);
}

// The keys that nobody asked for, but not those below them. A top-level key may exist only to hold
// an anchor.
void find_unread(const SettingsValue& value, std::vector<const SettingsValue*>& unread) {
  for (const SettingsValue& child : value.children) {
    if (child.asked) {
      find_unread(child, unread);
    } else if (!child.aliased || value.parent != nullptr) {
      unread.push_back(&child);
    }
  }
}

std::vector<std::string> asked_keys(const SettingsValue& mapping, bool only_absent) {
  std::vector<std::string> keys;
  for (const SettingsValue& child : mapping.children) {
    if (child.asked && !(only_absent && child.written)) keys.push_back(child.key);
  }
  return keys;
}

// The shallowest mapping at or below `top` in which `key` was asked for.
const SettingsValue* find_home_below(const SettingsValue& top, const std::string& key) {
  std::vector<const SettingsValue*> queue{&top};
  for (size_t next = 0; next < queue.size(); ++next) {
    for (const SettingsValue& child : queue[next]->children) {
      if (!child.asked) continue;
      if (child.key == key) return queue[next];
      queue.push_back(&child);
    }
  }
  return nullptr;
}

std::string describe_level(const SettingsValue& mapping) {
  return mapping.parent == nullptr ? "at the top level" : "under " + mapping.dotted_name();
}

std::string remedy_for(const SettingsValue& unread) {
  if (unread.key.find_first_of(":=") != std::string::npos) {
    return "write `key: value`, with a space after the colon";
  }
  if (!unread.key.empty() && unread.key.find_first_not_of("0123456789") == std::string::npos) {
    return "a number picks an item of a list, and there is no list here";
  }
  const std::vector<std::string> known = asked_keys(*unread.parent, false);
  for (const SettingsValue* top = unread.parent; top != nullptr; top = top->parent) {
    if (const SettingsValue* home = find_home_below(*top, unread.key)) {
      const std::string near = closest_word(unread.key, known);
      std::string otherwise = near.empty() ? "" : fmt::format(", or did you mean '{}'?", near);
      // A key of another section may be a namesake of what was meant.
      if (near.empty() && top != home && top != unread.parent && !known.empty()) {
        otherwise = "; or else " + suggest(unread.key, known);
      }
      return fmt::format("it belongs {}, so move it or check its indentation{}",
                         describe_level(*home), otherwise);
    }
  }
  return known.empty() ? "no keys belong there" : suggest(unread.key, known);
}

[[noreturn]] void reject(const SettingsValue& unread, const std::string& remedy) {
  throw InputError("{}: unknown key '{}' {}; {}", unread.origin(), unread.key,
                   describe_level(*unread.parent), remedy);
}

// A reader that stopped early has left good keys unread too, so this demands a close likeness to a
// key that was wanted and absent: `exclude_after` is no misspelling of `exclude`.
void reject_if_misspelt(const SettingsValue& unread) {
  const std::string meant = closest_word(unread.key, asked_keys(*unread.parent, true));
  if (!meant.empty() && std::abs(std::ssize(meant) - std::ssize(unread.key)) <= 2) {
    reject(unread, fmt::format("did you mean '{}'?", meant));
  }
}

}  // namespace

SettingsDocument::SettingsDocument(const std::string& text, const std::string& name,
                                   const std::filesystem::path& folder)
    : root_(std::make_shared<SettingsValue>()) {
  root_->source = std::make_shared<SettingsSource>(name, folder, true);
  parse_yaml(text, *root_);
}

void SettingsDocument::set(const std::string& assignment, const std::filesystem::path& folder) {
  const Source source = option_source("--set " + assignment, folder);
  const size_t equals = assignment.find('=');
  SettingsValue& value = locate_dotted(
      *root_, equals == std::string::npos ? "" : assignment.substr(0, equals), source);
  value.source = source;
  parse_yaml(assignment.substr(equals + 1), value);
}

void SettingsDocument::set(const std::string& key, const Settings& value) {
  overwrite(locate_dotted(*root_, key, option_source(value.value_->origin(), value.folder())),
            *value.value_);
}

void SettingsDocument::merge(const Settings& mapping, const std::vector<std::string>& left_out) {
  root_->kind = Kind::kMapping;
  for (const SettingsValue& child : mapping.value_->children) {
    if (child.written && std::ranges::count(left_out, child.key) == 0) merge_key(*root_, child);
  }
}

void SettingsDocument::pass_on(const Settings& part) { mark_asked(*part.value_); }

void SettingsDocument::set_text(const std::string& key, const std::string& text,
                                const std::filesystem::path& folder) {
  const Source source = option_source("--" + key, folder);
  SettingsValue& value = locate(*root_, {&key, 1}, source);
  value.source = source;
  value.kind = Kind::kScalar;
  value.scalar = text;
  value.children.clear();
}

void SettingsDocument::erase(const std::string& key) {
  const SettingsValue& value = locate(*root_, split_key(key), root_->source);
  value.parent->children.remove_if([&](const SettingsValue& other) { return &other == &value; });
}

void SettingsDocument::replace_step(size_t index, const std::string& steps) {
  SettingsValue replacement;
  replacement.source = root_->source;
  parse_yaml(steps, replacement);
  SettingsValue& list = *root_->find(kStepsKey);
  const auto replaced = std::next(list.children.begin(), static_cast<std::ptrdiff_t>(index));
  list.children.splice(list.children.erase(replaced), replacement.children);
  size_t position = 0;
  for (SettingsValue& step : list.children) {
    step.parent = &list;
    step.key = std::to_string(position++);
  }
}

void SettingsDocument::read(const std::function<void(const Settings&)>& reader) {
  std::vector<const SettingsValue*> unread;
  try {
    reader(Settings(root_));
  } catch (const InputError&) {
    find_unread(*root_, unread);
    for (const SettingsValue* value : unread) reject_if_misspelt(*value);
    throw;
  }
  find_unread(*root_, unread);
  if (!unread.empty()) reject(*unread.front(), remedy_for(*unread.front()));
}

std::string SettingsDocument::filled_in() const { return emit_yaml(*root_, {}, false); }

std::string SettingsDocument::filled_in(const Settings& part, const NamePath& name_path) {
  return as_yaml(part, name_path, false);
}

std::string SettingsDocument::as_yaml(const Settings& part, const NamePath& name_path,
                                      bool only_written) {
  return emit_yaml(*part.value_, name_path, only_written);
}

std::string SettingsDocument::as_lines(const Settings& part, const NamePath& name_path,
                                       bool only_written) {
  return emit_lines(*part.value_, name_path, only_written);
}

}  // namespace wring
