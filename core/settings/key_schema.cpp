#include <cmath>
#include <nlohmann/json.hpp>

#include "core/settings/key_reference.h"

namespace wring {
namespace {

using Json = nlohmann::ordered_json;

Json reference(const std::string& name) { return {{"$ref", "#/definitions/" + name}}; }

template <typename Number>
void add_number(const char* type, KeyType::Bounds<Number> bounds, Json& forms) {
  constexpr double kUnbounded = 0x1p53;
  Json& schema = forms.emplace_back(Json{{"type", type}});
  if (static_cast<double>(bounds.lowest) > -kUnbounded) schema["minimum"] = bounds.lowest;
  if (static_cast<double>(bounds.highest) < kUnbounded) schema["maximum"] = bounds.highest;
  forms.push_back(reference("spelt-number"));
}

void add_scalars(const KeyType& type, Json& forms) {
  if (!type.choices.empty()) forms.push_back({{"enum", type.choices}});
  if (type.is_text || type.is_path) forms.push_back({{"type", {"string", "number", "boolean"}}});
  if (type.is_flag) forms.push_back(reference("flag"));
  if (type.whole) add_number("integer", *type.whole, forms);
  if (type.real) add_number("number", *type.real, forms);
  if (!type.short_for.empty()) add_scalars(type.find(type.short_for)->type, forms);
}

// An editor cannot follow a link into the manual, so "[words](page)" becomes "words".
std::string without_links(std::string text) {
  for (size_t middle = text.find("]("); middle != std::string::npos; middle = text.find("](")) {
    text.erase(middle, text.find(')', middle) + 1 - middle);
    text.erase(text.rfind('[', middle - 1), 1);
  }
  return text;
}

class SchemaWriter {
 public:
  Json write(const KeyType& top) {
    Json schema{{"$schema", "http://json-schema.org/draft-07/schema#"}};
    schema.update(mapping(top, "top"));
    schema["patternProperties"]["^x-"] = {{"description", "Holds anchors."}};
    schema["definitions"] = definitions_;
    return schema;
  }

 private:
  Json mapping(const KeyType& type, const std::string& name) {
    Json schema{{"type", "object"}, {"additionalProperties", false}};
    for (const Key& key : type.any_name) {
      schema["additionalProperties"] = value(key.type, name + "." + key.name);
    }
    for (const KeyTable& table : type.tables) {
      for (const Key& key : table.keys) {
        Json property{{"description", without_links(key.meaning)}};
        property.update(value(key.type, name + "." + key.name));
        schema["properties"][key.name] = std::move(property);
        if (key.fallback.is_required) schema["required"].push_back(key.name);
      }
    }
    return schema;
  }

  Json value(const KeyType& type, const std::string& name) {
    Json forms = Json::array();
    add_scalars(type, forms);
    if (!type.tables.empty() || !type.any_name.empty()) {
      Json keys = mapping(type, name);
      if (type.is_one_key) {
        keys["maxProperties"] = 1;
        Json& names = forms.emplace_back()["enum"];
        for (const auto& key : keys["properties"].items()) names.push_back(key.key());
      }
      forms.push_back(std::move(keys));
    }
    forms.push_back({{"type", "null"}});
    if (!type.repeats) return {{"anyOf", forms}};
    forms.push_back({{"type", "array"}, {"items", reference(name)}});
    definitions_[name] = {{"anyOf", forms}};
    return {{"allOf", Json::array({reference(name)})}};  // beside $ref, a description is ignored
  }

  // What YAML takes for text, and wring for a flag or a number.
  Json definitions_ = Json::parse(R"json({
    "flag": {"type": ["boolean", "string"],
             "pattern": "^([Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF|true|false)$"},
    "spelt-number": {"type": "string", "pattern": "^ *[-+]?[0-9.][-+0-9.eE ]*(/[-+0-9.eE ]+)?$"}
  })json");
};

}  // namespace

std::string json_schema(const KeyType& top) { return SchemaWriter().write(top).dump(1) + "\n"; }

}  // namespace wring
