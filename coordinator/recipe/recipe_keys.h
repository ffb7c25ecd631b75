#pragma once

#include <cstdint>

#include "core/settings/key_table.h"

namespace wring {

inline constexpr int64_t kRecipeVersion = 1;

Key version_key();

// The top level of a recipe, with all that lies under it.
const Key& recipe_key();

}  // namespace wring
