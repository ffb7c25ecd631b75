#pragma once

#include <vector>

#include "core/settings/key_table.h"

// The keys of the steps that remove channels or weights.
namespace wring {

// Those of `prune` that a search takes too.
KeyTable prune_method_keys();
Key max_ratio_key();

std::vector<KeyTable> prune_keys();
std::vector<KeyTable> sparsify_keys();
std::vector<KeyTable> subnet_keys();

}  // namespace wring
