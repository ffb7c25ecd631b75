#pragma once

#include <vector>

#include "core/settings/key_table.h"

namespace wring {

std::vector<KeyTable> search_keys();

}  // namespace wring
