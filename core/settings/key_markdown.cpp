#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cctype>
#include <set>

#include "core/settings/key_reference.h"

namespace wring {
namespace {

std::string link_to(const KeyTable& table) {
  std::string anchor;
  for (const unsigned char letter : table.title) {
    if (letter == ' ') anchor += '-';
    if (std::isalnum(letter) != 0 || letter == '_' || letter == '-') {
      anchor += static_cast<char>(std::tolower(letter));
    }
  }
  return fmt::format("[{}](#{})", table.title, anchor);
}

// Leaves out a bound that only guards against overflow.
template <typename Number>
std::string describe_useful_bounds(KeyType::Bounds<Number> bounds) {
  constexpr Number kHuge = 1'000'000'000;
  if (bounds.lowest <= -kHuge) bounds.lowest = std::numeric_limits<Number>::lowest();
  if (bounds.highest >= kHuge) bounds.highest = std::numeric_limits<Number>::max();
  return describe_bounds(bounds);
}

std::string describe_forms(const KeyType& type) {
  std::vector<std::string> forms;
  if (type.is_flag) forms.emplace_back("a flag");
  if (!type.choices.empty()) forms.push_back(fmt::format("`{}`", fmt::join(type.choices, "`, `")));
  if (type.whole) forms.push_back(describe_useful_bounds(*type.whole));
  if (type.real) forms.push_back(describe_useful_bounds(*type.real));
  if (type.is_text) forms.emplace_back("text");
  if (type.is_path) forms.emplace_back("a path");
  if (!type.tables.empty()) {
    std::vector<std::string> links;
    links.reserve(type.tables.size());
    for (const KeyTable& table : type.tables) links.push_back(link_to(table));
    forms.push_back(
        fmt::format("{} of {}", type.is_one_key ? "one key" : "keys", fmt::join(links, ", ")));
  }
  if (!type.short_for.empty()) forms.push_back(fmt::format("its `{}` alone", type.short_for));
  for (const Key& key : type.any_name) {
    forms.push_back("names, each with " + describe_forms(key.type));
  }
  return fmt::format("{}{}", type.repeats ? "one or a list: " : "", fmt::join(forms, "; or "));
}

std::string describe_fallback(const Fallback& fallback) {
  if (fallback.scalar) return fmt::format("`{}`", *fallback.scalar);
  if (fallback.list) return fmt::format("`[{}]`", fmt::join(*fallback.list, ", "));
  return fallback.words;
}

void add_sections(const KeyType& type, std::set<std::string>& titles, std::string& page) {
  for (const Key& key : type.any_name) add_sections(key.type, titles, page);
  for (const KeyTable& table : type.tables) {
    if (!titles.insert(table.title).second) continue;
    page += fmt::format("\n## {}\n\n| Key | Takes | Default | Meaning |\n|---|---|---|---|\n",
                        table.title);
    for (const Key& key : table.keys) {
      page += fmt::format("| `{}` | {} | {} | {} |\n", key.name, describe_forms(key.type),
                          describe_fallback(key.fallback), key.meaning);
    }
    for (const Key& key : table.keys) add_sections(key.type, titles, page);
  }
}

}  // namespace

std::string markdown_reference(const KeyType& top) {
  std::set<std::string> titles;
  std::string page;
  add_sections(top, titles, page);
  return page;
}

}  // namespace wring
