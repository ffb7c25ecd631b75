// Readers declare their keys by reading them, so the schema is found by giving them documents and
// noting what they ask. Each question suggests values to try, which lead to the keys behind it.
#include <algorithm>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/base/error.h"
#include "core/settings/settings_document.h"
#include "core/settings/settings_value.h"

namespace wring {
namespace {

using Json = nlohmann::ordered_json;
using Kind = SettingsValue::Kind;
using Path = std::vector<std::string>;
using enum Questions::Kind;

// Stands for any of the keys that are the user's own names.
constexpr const char* kAnyName = "*";
constexpr const char* kAnyText = "x";

struct Assignment {
  Path path;
  Kind kind = Kind::kScalar;
  std::string scalar;  // of a list, its one item

  auto operator<=>(const Assignment&) const = default;
};
using Trial = std::vector<Assignment>;

// All that has been asked at one place. A list's items share its place, since one value may stand
// for a list of one.
struct Place {
  Questions questions;
  bool is_optional = false;  // it has been absent from a mapping, and not demanded
  std::map<std::string, Place> keys;

  bool takes_scalars() const {
    return std::ranges::any_of(std::array{kText, kFlag, kInteger, kReal, kChoice},
                               [&](Questions::Kind kind) { return questions.has(kind); });
  }
  // False for a key that is looked for only to be refused.
  bool takes_values() const {
    return takes_scalars() ||
           std::ranges::any_of(keys, [](const auto& key) { return key.second.takes_values(); });
  }
};

void assign(SettingsValue& root, const Assignment& assignment) {
  SettingsValue* value = &root;
  for (const std::string& key : assignment.path) {
    if (value->kind == Kind::kNull) value->kind = Kind::kMapping;
    SettingsValue* child = value->find(key);
    value = child != nullptr ? child : &value->add(key);
  }
  value->kind = assignment.kind;
  value->scalar = assignment.scalar;
  value->children.clear();
  if (assignment.kind == Kind::kList) assign(*value, {{"0"}, Kind::kScalar, assignment.scalar});
}

std::vector<Assignment> worth_trying(const Path& path, const Questions& asked) {
  std::vector<Assignment> tries{{path, Kind::kScalar, kAnyText}};
  const auto add = [&](const std::string& scalar) {
    tries.push_back({path, Kind::kScalar, scalar});
  };
  for (const std::string& choice : asked.choices) add(choice);
  if (asked.has(kFlag) || asked.has(kIsFlag)) {
    add("true");
    add("false");
  }
  if (asked.has(kInteger) || asked.has(kReal)) {
    add(fmt::to_string(std::clamp(asked.has(kReal) ? 0.5 : 1, asked.lowest, asked.highest)));
  }
  if (asked.has(kIsNumber)) add("1");
  if (asked.has(kIsList)) tries.push_back({path, Kind::kList, "1"});
  if (!asked.has(kChoice)) tries.push_back({path, Kind::kMapping});
  if (asked.has(kKeys)) tries.emplace_back(path, Kind::kNull).path.emplace_back(kAnyName);
  return tries;
}

class Survey {
 public:
  using Reader = std::function<void(const std::shared_ptr<SettingsValue>&)>;
  explicit Survey(Reader reader) : reader_(std::move(reader)) {}

  // Tries each value that a question suggests, once, in the document where it was first asked.
  void explore(const Trial& start) {
    waiting_.push_back(start);
    for (; !waiting_.empty(); waiting_.pop_front()) {
      const Trial& trial = waiting_.front();
      Path path;
      follow_up(*read(trial), root_, trial, path);
      if (!trial.empty() && trial.back().scalar == kAnyText) refusals_.push_back(trial);
    }
  }

  // Some keys are read only beside the right value of another.
  void retry_unread_keys() {
    for (auto& [place, trial] : second_chances_) {
      if (!place->takes_values()) read(trial);
    }
  }

  // A wrong value draws out the right ones, which may differ in each variant.
  void vary(const Trial& variant) {
    for (Trial trial : refusals_) {
      trial.insert(trial.end(), variant.begin(), variant.end());
      read(trial);
    }
  }

  const Place& root() const { return root_; }

 private:
  std::shared_ptr<SettingsValue> read(const Trial& trial) {
    auto document = std::make_shared<SettingsValue>();
    document->source = std::make_shared<SettingsSource>("", "/nonexistent");
    for (const Assignment& assignment : trial) assign(*document, assignment);
    try {
      reader_(document);
      was_accepted_ = true;
    } catch (const InputError&) {
      was_accepted_ = false;
    }
    record(*document, root_);
    return document;
  }

  static void record(const SettingsValue& value, Place& place) {
    place.questions.merge(value.questions);
    for (const SettingsValue& child : value.children) {
      if (!child.asked) continue;
      Place& own = value.kind == Kind::kList ? place : place.keys[child.key];
      own.is_optional |=
          value.kind == Kind::kMapping && !child.written && !child.questions.has(kRequired);
      record(child, own);
    }
  }

  void follow_up(const SettingsValue& value, const Place& place, const Trial& trial, Path& path) {
    const auto extended = [&](const Assignment& assignment) {
      Trial longer = trial;
      longer.push_back(assignment);
      return longer;
    };
    for (const SettingsValue& child : value.children) {
      if (!child.asked || value.kind == Kind::kList) continue;
      path.push_back(child.key);
      const Place& own = place.keys.at(child.key);
      if (met_.emplace(&own, child.questions.kinds).second) {
        for (const Assignment& assignment : worth_trying(path, child.questions)) {
          waiting_.push_back(extended(assignment));
        }
      } else if (was_accepted_ && !own.takes_values()) {
        second_chances_.emplace_back(&own, extended({path, Kind::kScalar, kAnyText}));
      }
      follow_up(child, own, trial, path);
      path.pop_back();
    }
  }

  Reader reader_;
  Place root_;
  bool was_accepted_ = false;  // the document that was read last
  std::deque<Trial> waiting_;
  std::set<std::pair<const Place*, uint32_t>> met_;
  std::vector<std::pair<const Place*, Trial>> second_chances_;
  std::vector<Trial> refusals_;
};

Json reference(const std::string& name) { return {{"$ref", "#/definitions/" + name}}; }

Json number_schema(const Questions& asked) {
  constexpr double kUnbounded = 0x1p53;
  Json schema{{"type", asked.has(kReal) ? "number" : "integer"}};
  const auto bound = [&](const char* keyword, double value) {
    if (std::abs(value) >= kUnbounded) return;
    schema[keyword] = asked.has(kReal) ? Json(value) : Json(static_cast<int64_t>(value));
  };
  bound("minimum", asked.lowest);
  bound("maximum", asked.highest);
  return schema;
}

void add_scalars(const Questions& asked, Json& forms) {
  if (asked.has(kChoice)) {
    forms.push_back({{"enum", asked.choices}});
  } else if (asked.has(kText)) {
    forms.push_back({{"type", {"string", "number", "boolean"}}});
  }
  if (asked.has(kFlag)) forms.push_back(reference("flag"));
  if (asked.has(kInteger) || asked.has(kReal)) {
    forms.push_back(number_schema(asked));
    forms.push_back(reference("spelt-number"));
  }
}

class SchemaWriter {
 public:
  Json write(const Place& root) {
    Json schema{{"$schema", "http://json-schema.org/draft-07/schema#"}};
    schema.update(mapping(root, "top"));
    schema["patternProperties"]["^x-"] = {{"description", "Holds anchors."}};
    schema["definitions"] = definitions_;
    return schema;
  }

 private:
  Json mapping(const Place& place, const std::string& name) {
    Json schema{{"type", "object"}, {"additionalProperties", false}};
    for (const auto& [key, inner] : place.keys) {
      if (!inner.takes_values()) continue;
      (key == kAnyName ? schema["additionalProperties"] : schema["properties"][key]) =
          value(inner, name + "." + key);
      if (key != kAnyName && !inner.is_optional && inner.questions.has(kRequired)) {
        schema["required"].push_back(key);
      }
    }
    return schema;
  }

  Json value(const Place& place, const std::string& name) {
    const Questions& asked = place.questions;
    Json forms = Json::array();
    add_scalars(asked, forms);
    if (!asked.shorthand_for.empty())
      add_scalars(place.keys.at(asked.shorthand_for).questions, forms);
    if (Json keys = mapping(place, name);
        keys.size() > 2 || keys["additionalProperties"] != false) {
      if (asked.has(kStandsForKey)) {
        keys["maxProperties"] = 1;
        Json& names = forms.emplace_back()["enum"];
        for (const auto& key : keys["properties"].items()) names.push_back(key.key());
      }
      forms.push_back(keys);
    }
    forms.push_back({{"type", "null"}});
    if (!asked.has(kItems)) return {{"anyOf", forms}};
    forms.push_back({{"type", "array"}, {"items", reference(name)}});
    definitions_[name] = {{"anyOf", forms}};
    return reference(name);
  }

  // What YAML takes for text, and wring for a flag or a number.
  Json definitions_ = Json::parse(R"json({
    "flag": {"type": ["boolean", "string"],
             "pattern": "^([Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF|true|false)$"},
    "spelt-number": {"type": "string", "pattern": "^ *[-+]?[0-9.][-+0-9.eE ]*(/[-+0-9.eE ]+)?$"}
  })json");
};

}  // namespace

std::string SettingsDocument::json_schema(const std::function<void(const Settings&)>& reader,
                                          const std::vector<Example>& starts,
                                          const std::vector<Example>& variants) {
  const auto assignments = [](const Example& example) {
    Trial trial;
    for (const auto& [path, text] : example) {
      trial.push_back({path, text.empty() ? Kind::kMapping : Kind::kScalar, text});
    }
    return trial;
  };
  Survey survey([&](const std::shared_ptr<SettingsValue>& root) { reader(Settings(root)); });
  for (const Example& start : starts) survey.explore(assignments(start));
  survey.explore({});  // which shows the keys that are required
  survey.retry_unread_keys();
  for (const Example& variant : variants) survey.vary(assignments(variant));
  return SchemaWriter().write(survey.root()).dump(1) + "\n";
}

}  // namespace wring
