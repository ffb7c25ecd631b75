#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

// The declaration of a document's keys. Settings reads values by it, and key_reference.h turns it
// into a schema and a page of the manual.
namespace wring {

struct Key;

// Several mappings may share one.
struct KeyTable {
  std::string title;  // its heading in the manual, which no other table has
  std::vector<Key> keys;
};

// The forms that a value may have. Made by the functions in `takes`, and joined with |.
struct KeyType {
  template <typename Number>
  struct Bounds {  // inclusive
    Number lowest;
    Number highest;
  };

  // Of a mapping. Null if there is none.
  const Key* find(const std::string& name) const;

  bool is_flag = false;
  bool is_text = false;
  bool is_path = false;
  std::vector<std::string> choices;
  std::optional<Bounds<int64_t>> whole;
  std::optional<Bounds<double>> real;
  std::vector<KeyTable> tables;  // a mapping of their keys
  std::vector<Key> any_name;     // one or none: a mapping of the user's own names
  std::string short_for;         // the key of `tables` whose value a scalar is
  bool is_one_key = false;       // the mapping has one key, for which a scalar may stand
  bool repeats = false;          // also a list of any of these, or of such lists
};

KeyType operator|(KeyType first, const KeyType& second);

// What holds if a key is absent. A constant converts to it.
struct Fallback {
  Fallback() = default;
  Fallback(const char* text) : scalar(text) {}
  Fallback(std::string text) : scalar(std::move(text)) {}
  Fallback(bool flag) : scalar(flag ? "true" : "false") {}
  Fallback(std::signed_integral auto number) : scalar(std::to_string(number)) {}
  Fallback(double number);
  Fallback(std::vector<std::string> texts) : list(std::move(texts)) {}
  Fallback(const std::vector<double>& numbers);

  static Fallback required();
  // Words for the manual, where the value is no constant and so is left to the reader.
  static Fallback varies(std::string words);

  std::optional<std::string> scalar;
  std::optional<std::vector<std::string>> list;
  std::string words;
  bool is_required = false;
};

struct Key {
  std::string name;
  KeyType type;
  Fallback fallback;
  std::string meaning;  // Markdown, with links that start from docs/
};

namespace takes {

KeyType flag();
KeyType text();
KeyType path();
KeyType one_of(std::vector<std::string> choices);
KeyType whole(int64_t lowest, int64_t highest = std::numeric_limits<int64_t>::max());
KeyType real(double lowest = std::numeric_limits<double>::lowest(),
             double highest = std::numeric_limits<double>::max());
KeyType mapping(std::vector<KeyTable> tables, std::string short_for = {});
KeyType one_key_of(KeyTable table);
KeyType by_name(KeyType value);
KeyType list_of(KeyType item);  // one item may stand for a list of one

}  // namespace takes

// As "a number from 0 to 1".
std::string describe_bounds(KeyType::Bounds<int64_t> bounds);
std::string describe_bounds(KeyType::Bounds<double> bounds);

}  // namespace wring
