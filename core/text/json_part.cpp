#include "core/text/json_part.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/base/error.h"

namespace wring {
namespace {

constexpr size_t kMostSteps = 32;

}  // namespace

bool is_token_number(const nlohmann::json& value) {
  return value.is_number_unsigned() && value.get<uint64_t>() <= std::numeric_limits<Token>::max();
}

JsonPart::JsonPart(const nlohmann::json& value, std::string place)
    : value_(&value), place_(std::move(place)) {}

JsonPart JsonPart::operator[](const std::string& key) const {
  static const nlohmann::json kAbsent;
  if (!value_->is_object()) fail("expected a mapping");
  const auto found = value_->find(key);
  return JsonPart(found == value_->end() ? kAbsent : *found,
                  place_.empty() ? key : place_ + "." + key);
}

bool JsonPart::present() const { return !value_->is_null(); }

const std::string& JsonPart::text() const {
  if (!value_->is_string()) fail("expected text");
  return value_->get_ref<const std::string&>();
}

bool JsonPart::flag(bool fallback) const {
  if (!present()) return fallback;
  if (!value_->is_boolean()) fail("expected true or false");
  return value_->get<bool>();
}

Token JsonPart::token() const {
  if (!is_token_number(*value_)) fail("expected a token's number");
  return value_->get<Token>();
}

std::vector<JsonPart> JsonPart::items(size_t most) const {
  if (present() && !value_->is_array()) fail("expected a list");
  if (value_->size() > most) refuse(fmt::format("a list of over {} items", most));
  std::vector<JsonPart> result;
  result.reserve(value_->size());
  for (const nlohmann::json& item : *value_) {
    result.emplace_back(item, fmt::format("{}[{}]", place_, result.size()));
  }
  return result;
}

std::vector<JsonPart> JsonPart::steps(const std::string& key) const {
  std::vector<JsonPart> result;
  std::vector<JsonPart> waiting;
  if (present()) waiting.push_back(*this);
  for (size_t seen = 0; !waiting.empty(); ++seen) {
    if (seen == kMostSteps) refuse(fmt::format("over {} steps", kMostSteps));
    const JsonPart step = waiting.back();
    waiting.pop_back();
    if (step["type"].text() != "Sequence") {
      result.push_back(step);
      continue;
    }
    step.allow_only({"type", key});
    const std::vector<JsonPart> inner = step[key].items(kMostSteps);
    waiting.insert(waiting.end(), inner.rbegin(), inner.rend());
  }
  return result;
}

void JsonPart::allow_only(std::initializer_list<std::string_view> keys) const {
  if (!value_->is_object()) fail("expected a mapping");
  for (auto entry = value_->begin(); entry != value_->end(); ++entry) {
    if (std::ranges::find(keys, entry.key()) == keys.end()) (*this)[entry.key()].refuse("this key");
  }
}

void JsonPart::fail(std::string_view problem) const {
  throw InputError("{}: {}; copy or download the file again",
                   place_.empty() ? "the top level" : place_, problem);
}

void JsonPart::refuse(std::string_view what) const {
  throw InputError(
      "{}: wring does not support {}; tokenize the text with the `tokenizers` package, and give "
      "the tokens as an .npz file",
      place_, what);
}

}  // namespace wring
