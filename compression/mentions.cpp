#include "compression/mentions.h"

namespace wring {

Key mentions_key(std::string name, std::string meaning, Fallback fallback) {
  return {std::move(name), takes::list_of(takes::text()), std::move(fallback), std::move(meaning)};
}

Key overrides_key(KeyTable table, std::string meaning) {
  const KeyTable match{
      "Every override",
      {mentions_key(
          "match",
          "Patterns of the layers that it is for. The last override that matches a layer decides.",
          Fallback::required())}};
  return {"overrides",
          takes::list_of(takes::mapping({match, std::move(table)})),
          {},
          std::move(meaning)};
}

std::vector<Mention> read_mentions(const Settings& list) {
  list.texts();  // so that the filled-in recipe shows the key
  std::vector<Mention> mentions;
  for (const Settings& item : list.items()) mentions.push_back({item.text(), item.where()});
  return mentions;
}

std::vector<Mention> read_match(const Settings& entry) {
  std::vector<Mention> patterns = read_mentions(entry["match"]);
  if (patterns.empty()) entry["match"].text();  // reports the missing key
  return patterns;
}

}  // namespace wring
