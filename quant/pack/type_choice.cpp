#include "quant/pack/type_choice.h"

#include <algorithm>
#include <map>

namespace wring {

std::vector<TypeGroup> group_layers(const std::vector<LayerToPack>& layers, const Target& target) {
  std::vector<TypeGroup> groups;
  std::map<std::string, size_t> places;
  for (size_t place = 0; place < layers.size(); ++place) {
    const LayerToPack& layer = layers[place];
    const auto [found, is_new] = places.try_emplace(layer.fused, groups.size());
    if (is_new) groups.push_back({.types = fitting_types(target, layer.unit)});
    TypeGroup& group = groups[found->second];
    group.layers.push_back(place);
    if (std::ranges::count(group.patterns, pattern_of(layer)) == 0)
      group.patterns.push_back(pattern_of(layer));
    group.is_open = group.is_open || layer.is_open;
    if (!layer.is_open) group.types = {layer.settings.format};
  }
  return groups;
}

void assign_types(std::vector<LayerToPack>& layers, const std::vector<TypeGroup>& groups,
                  const TypeChoice& choice) {
  for (size_t at = 0; at < groups.size(); ++at) {
    for (const size_t place : groups[at].layers) {
      if (layers[place].is_open) layers[place].settings.format = groups[at].types[choice[at]];
    }
  }
}

PackingOptions with_types(PackingOptions options, const std::vector<LayerToPack>& layers,
                          const std::vector<TypeGroup>& groups, const TypeChoice& choice) {
  std::map<std::pair<std::string, RoundingMethod>, std::vector<Mention>> patterns;
  for (size_t at = 0; at < groups.size(); ++at) {
    const TypeGroup& group = groups[at];
    if (!group.is_open) continue;
    const RoundingMethod rounding = layers[group.layers.front()].settings.rounding;
    for (const std::string& pattern : group.patterns) {
      patterns[{group.types[choice[at]]->name, rounding}].push_back({pattern});
    }
  }
  for (auto& [settings, own] : patterns) {
    options.overrides.push_back(
        {std::move(own), {&find_packed_format(settings.first), settings.second}});
  }
  return options;
}

TypePrices::TypePrices(const std::vector<LayerToPack>& layers, const std::vector<TypeGroup>& groups,
                       const Tensors& costs) {
  for (const TypeGroup& group : groups) {
    std::vector<KnapsackOption>& options = options_.emplace_back(group.types.size());
    for (const size_t place : group.layers) {
      const Tensor& weight = layers[place].weight;
      for (size_t type = 0; type < options.size(); ++type) {
        options[type].bytes += group.types[type]->file_bytes(weight.size());
        options[type].cost += costs[place].values<double>()[type];
      }
    }
  }
}

KnapsackOption TypePrices::total(const TypeChoice& choice) const {
  KnapsackOption sum{0, 0};
  for (size_t group = 0; group < choice.size(); ++group) {
    sum.bytes += of(group, choice[group]).bytes;
    sum.cost += of(group, choice[group]).cost;
  }
  return sum;
}

TypeChoice TypePrices::smallest_within(double cost) const {
  TypeChoice found = best_within(INT64_MAX);
  for (int64_t too_few = 0; too_few + 1 < total(found).bytes;) {
    const int64_t bytes = (too_few + total(found).bytes) / 2;
    TypeChoice tried = best_within(bytes);
    if (total(tried).bytes <= bytes && total(tried).cost <= cost) {
      found = std::move(tried);
    } else {
      too_few = bytes;
    }
  }
  return found;
}

}  // namespace wring
