#include "compression/mentions.h"

namespace wring {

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
