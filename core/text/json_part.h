#pragma once

#include <cstdint>
#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "core/text/token.h"

namespace wring {

// A value in tokenizer.json, which must outlive it. A value of the wrong type is an InputError that
// names its place, such as "pre_tokenizer.pretokenizers[1].type".
class JsonPart {
 public:
  explicit JsonPart(const nlohmann::json& value, std::string place = "");

  // Absent if the key is.
  JsonPart operator[](const std::string& key) const;
  bool present() const;  // false for a missing key and for null
  // For the long lists, whose items are too many to carry their places.
  const nlohmann::json& raw() const { return *value_; }

  const std::string& text() const;
  bool flag(bool fallback) const;
  Token token() const;
  // An absent list is empty.
  std::vector<JsonPart> items(size_t most) const;
  // Itself; none if it is absent; or if its type is Sequence, the steps of those under `key`.
  std::vector<JsonPart> steps(const std::string& key) const;

  // Refuses a mapping that has any other key.
  void allow_only(std::initializer_list<std::string_view> keys) const;
  [[noreturn]] void fail(std::string_view problem) const;
  // For something that is valid, but that would change the tokens in a way that wring cannot.
  [[noreturn]] void refuse(std::string_view what) const;

 private:
  const nlohmann::json* value_;
  std::string place_;
};

bool is_token_number(const nlohmann::json& value);

}  // namespace wring
