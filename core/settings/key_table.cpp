#include "core/settings/key_table.h"

#include <fmt/format.h>

#include <algorithm>

namespace wring {
namespace {

template <typename Number>
std::string describe_range(const char* noun, Number lowest, Number highest) {
  const bool has_lowest = lowest > std::numeric_limits<Number>::lowest();
  const bool has_highest = highest < std::numeric_limits<Number>::max();
  if (has_highest) return fmt::format("{} from {} to {}", noun, lowest, highest);
  return has_lowest ? fmt::format("{} of at least {}", noun, lowest) : noun;
}

}  // namespace

const Key* KeyType::find(const std::string& name) const {
  for (const KeyTable& table : tables) {
    const auto found = std::ranges::find(table.keys, name, &Key::name);
    if (found != table.keys.end()) return &*found;
  }
  return any_name.empty() ? nullptr : &any_name.front();
}

KeyType operator|(KeyType first, const KeyType& second) {
  const auto append = [](auto& list, const auto& more) {
    list.insert(list.end(), more.begin(), more.end());
  };
  first.is_flag |= second.is_flag;
  first.is_text |= second.is_text;
  first.is_path |= second.is_path;
  append(first.choices, second.choices);
  if (second.whole) first.whole = second.whole;
  if (second.real) first.real = second.real;
  append(first.tables, second.tables);
  append(first.any_name, second.any_name);
  if (!second.short_for.empty()) first.short_for = second.short_for;
  first.is_one_key |= second.is_one_key;
  first.repeats |= second.repeats;
  return first;
}

Fallback::Fallback(double number) : scalar(fmt::to_string(number)) {}

Fallback::Fallback(const std::vector<double>& numbers) : list(std::in_place) {
  for (const double number : numbers) list->push_back(fmt::to_string(number));
}

Fallback Fallback::required() {
  Fallback fallback = varies("required");
  fallback.is_required = true;
  return fallback;
}

Fallback Fallback::varies(std::string words) {
  Fallback fallback;
  fallback.words = std::move(words);
  return fallback;
}

namespace takes {

KeyType flag() { return {.is_flag = true}; }
KeyType text() { return {.is_text = true}; }
KeyType path() { return {.is_path = true}; }
KeyType one_of(std::vector<std::string> choices) { return {.choices = std::move(choices)}; }
KeyType whole(int64_t lowest, int64_t highest) { return {.whole = {{lowest, highest}}}; }
KeyType real(double lowest, double highest) { return {.real = {{lowest, highest}}}; }

KeyType mapping(std::vector<KeyTable> tables, std::string short_for) {
  return {.tables = std::move(tables), .short_for = std::move(short_for)};
}

KeyType one_key_of(KeyTable table) { return {.tables = {std::move(table)}, .is_one_key = true}; }
KeyType by_name(KeyType value) { return {.any_name = {Key{"*", std::move(value)}}}; }

KeyType list_of(KeyType item) {
  item.repeats = true;
  return item;
}

}  // namespace takes

std::string describe_bounds(KeyType::Bounds<int64_t> bounds) {
  return describe_range("a whole number", bounds.lowest, bounds.highest);
}

std::string describe_bounds(KeyType::Bounds<double> bounds) {
  return describe_range("a number", bounds.lowest, bounds.highest);
}

}  // namespace wring
