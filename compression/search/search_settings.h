#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compression/prune/prune_settings.h"
#include "quant/target.h"
#include "search/search.h"

namespace wring {

// What a search can limit. All but the last are shares of the model that it was given.
enum class Measure : uint8_t { kMultiplyAdds, kParameters, kSize, kAverageBits };
std::vector<std::string> measure_keys();  // in that order

struct Limit {
  Measure measure;
  double most;
  std::string where;
};

struct SearchSettings {
  SearchOptions search;
  bool by_metric = false;  // and not by the outputs' noise
  std::vector<Limit> limits;

  // Each is absent unless its choices are searched. The texts are their keys, as YAML.
  std::optional<PruneSettings> prune;
  std::string prune_keys;
  std::optional<QuantizeOptions> quantize;
  std::string quantize_keys;
  std::vector<int> weight_bits;  // ascending

  std::string where;
};

SearchSettings read_search_settings(const Settings& keys, const Target& target);

}  // namespace wring
