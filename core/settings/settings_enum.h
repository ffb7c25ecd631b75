#pragma once

#include <algorithm>

#include "core/settings/settings.h"

namespace wring {

// The key's choices are in the order of the enumerators. `fallback` overrides the declared one.
template <typename Enum>
Enum read_enum(const Settings& value, std::optional<Enum> fallback = {}) {
  const std::vector<std::string>& names = value.choices();
  const std::string chosen =
      fallback ? value.choice(names.at(static_cast<size_t>(*fallback))) : value.choice();
  return static_cast<Enum>(std::ranges::find(names, chosen) - names.begin());
}

}  // namespace wring
