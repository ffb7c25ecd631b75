#pragma once

#include <algorithm>

#include "core/settings/settings.h"

namespace wring {

// `names` are in the order of the enumerators.
template <typename Enum>
Enum read_enum(const Settings& value, const std::vector<std::string>& names, Enum fallback) {
  const std::string chosen = value.choice(names, names[static_cast<size_t>(fallback)]);
  return static_cast<Enum>(std::ranges::find(names, chosen) - names.begin());
}

}  // namespace wring
