#include "core/settings/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <stdexcept>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/settings/key_table.h"
#include "core/settings/settings_value.h"

namespace wring {
namespace {

using Kind = SettingsValue::Kind;

template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  const size_t first = text.find_first_not_of(" +");
  if (first == std::string_view::npos) return std::nullopt;
  const char* end = text.data() + text.find_last_not_of(' ') + 1;
  Number number{};
  const auto [stop, failure] = std::from_chars(&text[first], end, number);
  if (failure != std::errc() || stop != end) return std::nullopt;
  return number;
}

// A number, or a fraction such as 1/255.
std::optional<double> parse_real(std::string_view text) {
  const size_t slash = text.find('/');
  if (slash == std::string_view::npos) return parse_number<double>(text);
  const std::optional<double> numerator = parse_number<double>(text.substr(0, slash));
  const std::optional<double> denominator = parse_number<double>(text.substr(slash + 1));
  if (!numerator || !denominator || *denominator == 0) return std::nullopt;
  return *numerator / *denominator;
}

// Also 1e3 and 8.0, while a double holds them exactly.
std::optional<int64_t> parse_integer(std::string_view text) {
  if (const std::optional<int64_t> exact = parse_number<int64_t>(text)) return exact;
  const std::optional<double> real = parse_number<double>(text);
  if (!real || std::abs(*real) > 0x1p53 || *real != std::floor(*real)) return std::nullopt;
  return static_cast<int64_t>(*real);
}

std::optional<bool> parse_flag(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  if (text == "true" || text == "yes" || text == "on") return true;
  if (text == "false" || text == "no" || text == "off") return false;
  return std::nullopt;
}

// Reading a key as what it is not declared to be is a fault of the program.
void require_declared(bool is_declared, const SettingsValue& value, const char* form) {
  if (is_declared) return;
  throw std::logic_error(fmt::format("'{}' is not declared as {}", value.dotted_name(), form));
}

std::string describe_content(const SettingsValue& value) {
  if (value.kind == Kind::kScalar) return fmt::format("'{:.60}'", value.scalar);
  return value.kind == Kind::kList ? "a list" : "a mapping";
}

void require_mapping(const Settings& settings, const SettingsValue& value) {
  if (!settings.present() || settings.is_mapping()) return;
  settings.fail(
      fmt::format("expected `key: value` pairs, with a space after each colon, but got {}",
                  describe_content(value)));
}

std::filesystem::path expand_home(const std::string& text) {
  const char* home = std::getenv("HOME");
  if (home == nullptr || (text != "~" && !text.starts_with("~/"))) return text;
  return home + text.substr(1);
}

// Drops "." and leading "..". A later ".." stays, since it may follow a symbolic link.
std::filesystem::path resolve(const std::filesystem::path& folder,
                              const std::filesystem::path& path) {
  std::filesystem::path resolved = folder;
  for (const std::filesystem::path& part : path) {
    std::error_code unreadable;
    if (part == ".." && resolved.filename() != ".." &&
        !std::filesystem::is_symlink(resolved, unreadable)) {
      resolved = resolved.parent_path();
    } else if (part != "." && !part.empty()) {
      resolved /= part;
    }
  }
  return resolved;
}

}  // namespace

SettingsValue* SettingsValue::find(std::string_view wanted) {
  const auto found = std::ranges::find(children, wanted, &SettingsValue::key);
  return found == children.end() ? nullptr : &*found;
}

SettingsValue& SettingsValue::add(std::string child_key) {
  SettingsValue& child = children.emplace_back();
  child.key = std::move(child_key);
  child.parent = this;
  child.source = source;
  child.line = line;
  return child;
}

bool SettingsValue::is_step_list() const { return kind == Kind::kList && key == kStepsKey; }

std::string SettingsValue::origin() const {
  return source->has_lines && line > 0 ? fmt::format("{}:{}", source->name, line) : source->name;
}

std::string SettingsValue::dotted_name() const {
  if (parent == nullptr) return "";
  std::string above = parent->dotted_name();
  if (parent->is_step_list()) return above;
  return above.empty() ? key : above + "." + key;
}

Settings::Settings(std::shared_ptr<SettingsValue> value) : value_(std::move(value)) {}

void Settings::declare(const Key& key) const { value_->declaration = &key; }

const Key& Settings::declaration() const {
  require_declared(value_->declaration != nullptr, *value_, "a key");
  return *value_->declaration;
}

Settings Settings::view(SettingsValue& other, const Key* key) const {
  other.declaration = key;
  other.asked = true;
  return Settings(std::shared_ptr<SettingsValue>(value_, &other));
}

Settings Settings::operator[](const std::string& key) const {
  require_mapping(*this, *value_);
  const Key* declared = value_->declaration == nullptr ? nullptr : declaration().type.find(key);
  if (SettingsValue* child = value_->find(key)) return view(*child, declared);
  SettingsValue& absent = value_->add(key);
  absent.written = false;
  return view(absent, declared);
}

bool Settings::present() const { return value_->kind != Kind::kNull; }
bool Settings::is_mapping() const { return value_->kind == Kind::kMapping; }

bool Settings::is_list() const { return value_->kind == Kind::kList; }

bool Settings::is_number() const {
  return value_->kind == Kind::kScalar && !value_->quoted && parse_real(value_->scalar);
}

bool Settings::is_flag() const {
  return value_->kind == Kind::kScalar && !value_->quoted && parse_flag(value_->scalar).has_value();
}

Settings Settings::expanded() const {
  const KeyType& type = declaration().type;
  require_declared(type.is_one_key || !type.short_for.empty(), *value_, "a shorthand");
  if (value_->kind != Kind::kScalar) return *this;
  value_->kind = Kind::kMapping;
  const std::string& key = type.is_one_key ? value_->scalar : type.short_for;
  if (value_->find(key) != nullptr) return *this;
  SettingsValue& child = value_->add(key);
  if (type.is_one_key) return *this;
  child.kind = Kind::kScalar;
  child.scalar = value_->scalar;
  child.quoted = value_->quoted;
  return *this;
}

std::vector<Settings> Settings::items() const {
  if (!present()) return {};
  if (value_->kind != Kind::kList) return {*this};
  std::vector<Settings> items;
  for (SettingsValue& child : value_->children) items.push_back(view(child, value_->declaration));
  return items;
}

std::vector<std::string> Settings::keys() const {
  require_mapping(*this, *value_);
  std::vector<std::string> keys;
  for (const SettingsValue& child : value_->children) {
    if (child.written) keys.push_back(child.key);
  }
  return keys;
}

const std::string& Settings::scalar(const std::string& expected) const {
  if (value_->kind == Kind::kScalar) return value_->scalar;
  if (present()) fail(fmt::format("expected {}, but got {}", expected, describe_content(*value_)));
  fail(fmt::format("this is required, but {}; give {}", value_->written ? "empty" : "missing",
                   expected));
}

std::string Settings::text(std::optional<std::string> fallback) const {
  if (!fallback) fallback = declaration().fallback.scalar;
  if (present() || !fallback) return scalar("a name or other text");
  value_->filled_scalar = fallback;
  return *std::move(fallback);
}

const std::vector<std::string>& Settings::choices() const {
  require_declared(!declaration().type.choices.empty(), *value_, "a choice");
  return declaration().type.choices;
}

std::string Settings::choice(std::optional<std::string> fallback) const {
  if (!present() && (fallback || declaration().fallback.scalar)) return text(std::move(fallback));
  return choice_among(choices());
}

std::string Settings::choice_among(const std::vector<std::string>& choices) const {
  const std::string& chosen = scalar("one of " + join(choices));
  if (std::ranges::find(choices, chosen) == choices.end()) {
    fail(fmt::format("unknown value '{}'; {}", chosen, suggest(chosen, choices)));
  }
  return chosen;
}

bool Settings::flag(std::optional<bool> fallback) const {
  const Key& key = declaration();
  require_declared(key.type.is_flag, *value_, "a flag");
  if (!fallback && key.fallback.scalar) fallback = parse_flag(*key.fallback.scalar);
  const std::optional<bool> flag =
      !present() && fallback ? fallback : parse_flag(scalar("true or false"));
  if (!flag) fail("expected true or false, but got " + describe_content(*value_));
  value_->filled_scalar = *flag ? "true" : "false";
  return *flag;
}

int64_t Settings::integer(std::optional<int64_t> fallback) const {
  const Key& key = declaration();
  require_declared(key.type.whole.has_value(), *value_, "a whole number");
  if (!fallback && key.fallback.scalar) fallback = parse_integer(*key.fallback.scalar);
  if (present() || !fallback)
    return integer_within(key.type.whole->lowest, key.type.whole->highest);
  value_->filled_scalar = std::to_string(*fallback);
  return *fallback;
}

int64_t Settings::integer_within(int64_t lowest, int64_t highest) const {
  const std::string expected = describe_bounds(KeyType::Bounds<int64_t>{lowest, highest});
  const std::optional<int64_t> number = parse_integer(scalar(expected));
  if (!number || *number < lowest || *number > highest) {
    fail(fmt::format("expected {}, but got {}", expected, describe_content(*value_)));
  }
  value_->filled_scalar = std::to_string(*number);
  return *number;
}

double Settings::real(std::optional<double> fallback) const {
  const Key& key = declaration();
  require_declared(key.type.real.has_value(), *value_, "a number");
  if (!fallback && key.fallback.scalar) fallback = parse_real(*key.fallback.scalar);
  if (present() || !fallback) return real_within(key.type.real->lowest, key.type.real->highest);
  value_->filled_scalar = fmt::format("{}", *fallback);
  return *fallback;
}

double Settings::real_within(double lowest, double highest) const {
  const std::string expected = describe_bounds(KeyType::Bounds<double>{lowest, highest});
  const std::optional<double> number = parse_real(scalar(expected));
  if (!number || std::isnan(*number) || *number < lowest || *number > highest) {
    fail(fmt::format("expected {}, but got {}", expected, describe_content(*value_)));
  }
  return *number;
}

std::filesystem::path Settings::path(std::optional<std::string> fallback) const {
  require_declared(declaration().type.is_path, *value_, "a path");
  value_->is_path = true;
  const std::string written = !present() && fallback ? *std::move(fallback) : scalar("a path");
  if (written.empty()) fail("the path is empty; name a file or folder");
  std::filesystem::path resolved = resolve(folder(), expand_home(written));
  value_->filled_scalar = resolved.string();
  return resolved;
}

std::filesystem::path Settings::folder() const { return value_->source->folder; }

std::vector<std::string> Settings::texts() const {
  std::vector<std::string> texts;
  if (!present()) {
    texts = declaration().fallback.list.value_or(texts);
    fill_in(texts);
  }
  for (const Settings& item : items()) texts.push_back(item.text());
  return texts;
}

std::vector<double> Settings::reals() const {
  std::vector<double> numbers;
  if (!present()) {
    for (const std::string& text : texts()) numbers.push_back(parse_real(text).value());
  }
  for (const Settings& item : items()) numbers.push_back(item.real());
  return numbers;
}

void Settings::fill_in(const std::vector<std::string>& texts) const { value_->filled_list = texts; }

void Settings::fill_in_path(const std::filesystem::path& path) const {
  value_->filled_scalar = path.string();
}

std::string Settings::where() const {
  const std::string name = value_->dotted_name();
  return name.empty() ? value_->origin() : value_->origin() + ": " + name;
}

void Settings::fail(const std::string& problem) const {
  throw InputError("{}: {}", where(), problem);
}

}  // namespace wring
