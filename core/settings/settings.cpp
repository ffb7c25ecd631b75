#include "core/settings/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/settings/settings_value.h"

namespace wring {
namespace {

using Kind = SettingsValue::Kind;
using enum Questions::Kind;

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

template <typename Number>
std::string describe_range(const char* noun, Number lowest, Number highest) {
  const bool has_lowest = lowest > std::numeric_limits<Number>::lowest();
  const bool has_highest = highest < std::numeric_limits<Number>::max();
  if (has_highest) return fmt::format("{} from {} to {}", noun, lowest, highest);
  return has_lowest ? fmt::format("{} of at least {}", noun, lowest) : noun;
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

void Questions::merge(const Questions& other) {
  kinds |= other.kinds;
  for (const std::string& choice : other.choices) {
    if (std::ranges::find(choices, choice) == choices.end()) choices.push_back(choice);
  }
  lowest = std::min(lowest, other.lowest);
  highest = std::max(highest, other.highest);
  if (!other.shorthand_for.empty()) shorthand_for = other.shorthand_for;
}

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

Settings Settings::view(SettingsValue& other) const {
  other.asked = true;
  return Settings(std::shared_ptr<SettingsValue>(value_, &other));
}

Settings Settings::operator[](const std::string& key) const {
  require_mapping(*this, *value_);
  if (SettingsValue* child = value_->find(key)) return view(*child);
  SettingsValue& absent = value_->add(key);
  absent.written = false;
  return view(absent);
}

bool Settings::present() const { return value_->kind != Kind::kNull; }
bool Settings::is_mapping() const { return value_->kind == Kind::kMapping; }

bool Settings::is_list() const {
  value_->questions.note(kIsList);
  return value_->kind == Kind::kList;
}

bool Settings::is_number() const {
  value_->questions.note(kIsNumber);
  return value_->kind == Kind::kScalar && !value_->quoted && parse_real(value_->scalar);
}

bool Settings::is_flag() const {
  value_->questions.note(kIsFlag);
  return value_->kind == Kind::kScalar && !value_->quoted && parse_flag(value_->scalar).has_value();
}

Settings Settings::expand_as_value_of(const std::string& key) const {
  value_->questions.shorthand_for = key;
  if (value_->kind != Kind::kScalar) return *this;
  value_->kind = Kind::kMapping;
  if (value_->find(key) == nullptr) {
    SettingsValue& child = value_->add(key);
    child.kind = Kind::kScalar;
    child.scalar = value_->scalar;
    child.quoted = value_->quoted;
  }
  return *this;
}

Settings Settings::expand_as_key() const {
  value_->questions.note(kStandsForKey);
  if (value_->kind != Kind::kScalar) return *this;
  value_->kind = Kind::kMapping;
  if (value_->find(value_->scalar) == nullptr) value_->add(value_->scalar);
  return *this;
}

std::vector<Settings> Settings::items() const {
  value_->questions.note(kItems);
  if (!present()) return {};
  if (value_->kind != Kind::kList) return {*this};
  std::vector<Settings> items;
  for (SettingsValue& child : value_->children) items.push_back(view(child));
  return items;
}

std::vector<std::string> Settings::keys() const {
  value_->questions.note(kKeys);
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
  value_->questions.note(kRequired);
  fail(fmt::format("this is required, but {}; give {}", value_->written ? "empty" : "missing",
                   expected));
}

std::string Settings::text(std::optional<std::string> fallback) const {
  value_->questions.note(kText);
  if (present() || !fallback) return scalar("a name or other text");
  value_->filled_scalar = fallback;
  return *std::move(fallback);
}

std::string Settings::choice(const std::vector<std::string>& choices,
                             std::optional<std::string> fallback) const {
  value_->questions.merge({1U << kChoice, choices});
  if (!present() && fallback) return text(std::move(fallback));
  const std::string& chosen = scalar("one of " + join(choices));
  if (std::ranges::find(choices, chosen) == choices.end()) {
    fail(fmt::format("unknown value '{}'; {}", chosen, suggest(chosen, choices)));
  }
  return chosen;
}

bool Settings::flag(std::optional<bool> fallback) const {
  value_->questions.note(kFlag);
  const std::optional<bool> flag =
      !present() && fallback ? fallback : parse_flag(scalar("true or false"));
  if (!flag) fail("expected true or false, but got " + describe_content(*value_));
  value_->filled_scalar = *flag ? "true" : "false";
  return *flag;
}

int64_t Settings::integer(int64_t lowest, int64_t highest, std::optional<int64_t> fallback) const {
  value_->questions.merge(
      {1U << kInteger, {}, static_cast<double>(lowest), static_cast<double>(highest)});
  std::optional<int64_t> number = fallback;
  if (present() || !fallback) {
    const std::string expected = describe_range("a whole number", lowest, highest);
    number = parse_integer(scalar(expected));
    if (!number || *number < lowest || *number > highest) {
      fail(fmt::format("expected {}, but got {}", expected, describe_content(*value_)));
    }
  }
  value_->filled_scalar = std::to_string(*number);
  return *number;
}

double Settings::real(double lowest, double highest, std::optional<double> fallback) const {
  value_->questions.merge({1U << kReal, {}, lowest, highest});
  if (!present() && fallback) {
    value_->filled_scalar = fmt::format("{}", *fallback);
    return *fallback;
  }
  const std::string expected = describe_range("a number", lowest, highest);
  const std::optional<double> number = parse_real(scalar(expected));
  if (!number || std::isnan(*number) || *number < lowest || *number > highest) {
    fail(fmt::format("expected {}, but got {}", expected, describe_content(*value_)));
  }
  return *number;
}

std::filesystem::path Settings::path(std::optional<std::string> fallback) const {
  value_->questions.note(kText);
  value_->questions.note(kPath);
  const std::string written = !present() && fallback ? *std::move(fallback) : scalar("a path");
  if (written.empty()) fail("the path is empty; name a file or folder");
  std::filesystem::path resolved = resolve(folder(), expand_home(written));
  value_->filled_scalar = resolved.string();
  return resolved;
}

std::filesystem::path Settings::folder() const { return value_->source->folder; }

std::vector<std::string> Settings::texts(const std::vector<std::string>& fallback) const {
  value_->questions.note(kItems);
  if (!present()) {
    fill_in(fallback);
    return fallback;
  }
  std::vector<std::string> texts;
  for (const Settings& item : items()) texts.push_back(item.text());
  return texts;
}

void Settings::fill_in(const std::vector<std::string>& texts) const { value_->filled_list = texts; }

std::string Settings::where() const {
  const std::string name = value_->dotted_name();
  return name.empty() ? value_->origin() : value_->origin() + ": " + name;
}

void Settings::fail(const std::string& problem) const {
  throw InputError("{}: {}", where(), problem);
}

}  // namespace wring
